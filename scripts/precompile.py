#!/usr/bin/env python3
"""The same as `tpu-spec precompile`. docs/cloud-tpu.md describes it."""

import sys

from tpu_spec.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "precompile")
    sys.exit(main())
