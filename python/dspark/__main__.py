"""`python -m dspark`."""

from dspark._cli import main

raise SystemExit(main())
