"""`python -m lockstep_launcher`, for a checkout that is not installed."""

from lockstep_launcher.cli import main

raise SystemExit(main())
