import json
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.shard.harness import Harness, random_tokens

ROOT = Path(__file__).parents[2]


@pytest.mark.accelerators
def test_xla_gives_right_tokens_with_no_late_compilation_or_fallback(tiny_model):
    paths = os.pathsep.join(str(ROOT / folder) for folder in (".", "proto", "shard"))
    # torch-xla links against Python's shared library.
    env = {
        "PJRT_DEVICE": "CPU",
        "PYTHONPATH": paths,
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    command = [ROOT / ".venv-xla/bin/python", "-m", "tests.accelerators.xla_run", tiny_model]
    report = json.loads(subprocess.check_output(command, env=os.environ | env))
    assert report["compiled_at_start"] > 0
    assert (report["compiled_later"], report["fallbacks"]) == (0, [])
    assert report["alone"] == report["together"]
    prompts = [random_tokens(length, length) for length in (1, 37, 530)]
    expected = Harness(tiny_model, dtype="float16").generate(prompts, 4)
    for ours, theirs in zip(report["together"], expected, strict=True):
        assert [id for id, _ in ours] == [token.id for token in theirs]
        assert [value for _, value in ours] == pytest.approx([t.logprob for t in theirs], abs=0.02)
