import sys

from torch_clr.cli import main

sys.exit(main())
