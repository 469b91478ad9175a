import sys

from modelkiln.cli.main import main

sys.exit(main())
