import gc
import sys

from sweep.cli.main import main

if __name__ == "__main__":
    gc.set_threshold(200_000)  # at the default of 700, imports alone set off hundreds of collections
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    status = main(sys.argv[1:])
    gc.freeze()  # or Python collects once more on its way out
    sys.exit(status)
