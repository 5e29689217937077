import gc
import os
import sys
from pathlib import Path

from sweep.cli.main import main

if __name__ == "__main__":
    gc.set_threshold(200_000)  # at the default of 700, imports alone set off hundreds of collections
    # A closed stream's number would go to the next file that is opened, and children would print into that.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, stream := Path(os.devnull).open(mode))  # noqa: SIM115 - for the whole run
            os.set_inheritable(stream.fileno(), True)
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    status = main(sys.argv[1:])
    gc.freeze()  # or Python collects once more on its way out
    sys.exit(status)
