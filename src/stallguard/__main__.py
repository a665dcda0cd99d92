import sys

from stallguard.cli import main

sys.exit(main())
