"""Run the launcher as a script, which keeps the working folder off Python's path."""

import runpy

if __name__ == "__main__":
    runpy.run_module("milepost_launcher", run_name="__main__")
