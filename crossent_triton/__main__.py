"""Run a training script with every transformers language model patched, lazily, as it is made, and TRL too."""

import argparse
import atexit
import collections
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from .core.options import check_options
from .core.watch import Seen, watch
from .parallel.overrides import Method, wrapped

USAGE = "python -m crossent_triton [OPTIONS] (SCRIPT | -m MODULE) [ARGS]"
TAKE_A_VALUE = ("--gradient-tolerance", "--max-workspace-bytes")


class AfterImport(importlib.abc.MetaPathFinder):
    """Calls `action(module)` once the script has imported a module.

    Importing transformers ourselves would come before the variables that a script sets for it, such as `HF_HOME`.
    """

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, path: Any, target: object = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self.name else None
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = wrapped(spec.loader.exec_module, self.run_and_act)  # type: ignore[assignment, method-assign]
        return spec

    def run_and_act(self, exec_module: Method, module: ModuleType) -> None:
        exec_module(module)
        self.action(module)


def patch_new_models(options: dict[str, Any], modeling_utils: ModuleType) -> None:
    def post_init(original: Method, model: Any) -> None:
        """Every model's constructor ends with this. One that contains another ends later, and takes over its patch."""
        from .hf import automatic  # only now, since transformers was in the middle of being imported

        original(model)
        automatic.patch_if_language_model(model, **options)

    modeling_utils.PreTrainedModel.post_init = wrapped(modeling_utils.PreTrainedModel.post_init, post_init)


def summary(seen: Seen) -> str:
    if not (seen.fused or seen.built):
        return "crossent_triton: no transformers language model ran in this process"
    reasons = "".join(f"; {count} because {reason}" for reason, count in collections.Counter(seen.built).most_common())
    return f"crossent_triton: fused calls: {seen.fused}; logits built: {len(seen.built)}{reasons}"


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our own options, and the command that follows them, which argparse must not look into."""
    parser = argparse.ArgumentParser(usage=USAGE, description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--strict", action="store_true", help="a training step that builds logits or fuses nothing is an error"
    )
    parser.add_argument(
        "--gradient-tolerance", type=float, metavar="T", help="sample backward, to an error such as 0.01"
    )
    parser.add_argument("--max-workspace-bytes", type=float, metavar="B", help="the most that a head may allocate")
    end = 0
    while end < len(argv) and argv[end].startswith("-") and argv[end] != "-m":
        end += 2 if argv[end] in TAKE_A_VALUE else 1
    arguments, command = parser.parse_args(argv[:end]), argv[end:]
    if command in ([], ["-m"]):
        parser.error("name a script, or a module after -m")
    if command[0] != "-m" and not Path(command[0]).exists():
        parser.error(f"there is no file {command[0]!r}")
    try:
        check_options(
            gradient_tolerance=arguments.gradient_tolerance, max_workspace_bytes=arguments.max_workspace_bytes
        )
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    return arguments, command


def main(argv: list[str]) -> None:
    arguments, command = parse(argv)
    options = {"gradient_tolerance": arguments.gradient_tolerance, "max_workspace_bytes": arguments.max_workspace_bytes}
    sys.meta_path.insert(0, AfterImport("transformers.modeling_utils", functools.partial(patch_new_models, options)))
    with watch(strict=arguments.strict) as seen:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            atexit.register(lambda: print(summary(seen), file=sys.stderr))  # and so after any traceback
        if command[0] == "-m":
            sys.argv = command[1:]
            runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = command, str(Path(command[0]).resolve().parent)
            runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
