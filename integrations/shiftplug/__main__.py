"""`python -m shiftplug` is the `shiftplug` command."""

from shiftplug.cli._app import main

raise SystemExit(main())
