"""Keeps the table in docs/settings.md current. Run this file as a script to rewrite it."""

import re
from pathlib import Path

from lockstep_launcher.parsers import SWITCH
from lockstep_launcher.settings import ALL

PAGE = Path(__file__).parents[2] / "docs/settings.md"
TABLE = re.compile(r"^\| Flag \| Variable \|.*\n(\|.*\n)*", re.M)


def row(setting):
    flag, meaning = f"`{setting.flag} {setting.parse.placeholder}`", setting.help
    if setting.parse is SWITCH:
        flag = f"`{setting.flag}`, `--no-{setting.name}`"
    elif setting.parse.placeholder in ("N", "NAME", "SECONDS"):
        meaning += f" It is {setting.parse.accepts}."
    cells = [re.sub(r"--[a-z-]+", r"`\g<0>`", text) for text in (setting.default_text, meaning)]
    return f"| {flag} | `{setting.env}` | {' | '.join(cells)} |\n"


def current_page():
    table = "| Flag | Variable | Default | Meaning |\n|---|---|---|---|\n" + "".join(map(row, ALL))
    page, tables = TABLE.subn(lambda _: table, PAGE.read_text())
    assert tables == 1
    return page


def test_the_table_of_settings_is_current():
    assert PAGE.read_text() == current_page(), "Run: python tests/launcher/test_manual.py"


if __name__ == "__main__":
    PAGE.write_text(current_page())
