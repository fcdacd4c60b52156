import sys

from tpu_spec.cli.main import main

sys.exit(main())
