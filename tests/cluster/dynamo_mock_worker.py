"""Starts Dynamo's mock worker from an engine's command line. It refuses the engine's flags, so they go."""

import argparse
import os
import sys

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("model")
parser.add_argument("--disaggregation-mode")
given = parser.parse_known_args()[0]
mode = ["--disaggregation-mode", given.disaggregation_mode] if given.disaggregation_mode else []
os.execv(sys.executable, [sys.executable, "-m", "dynamo.mocker", "--model-path", given.model, *mode])
