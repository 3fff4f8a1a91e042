"""Entry point for `python -m camoquant`."""

from camoquant.cli import main

main()
