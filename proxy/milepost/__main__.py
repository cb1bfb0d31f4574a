"""Run the `milepost` command, for `python -m milepost`."""

import sys

from milepost.cli import main

sys.exit(main())
