"""The `vllm-graft` command."""

import argparse
import errno
import os
import sys
from pathlib import Path

from vllm_graft.bench.flags import add_flags
from vllm_graft.errors import GraftError
from vllm_graft.patching import tree as patching
from vllm_graft.paths import COREX, vendored_trees
from vllm_graft.submit import submit
from vllm_graft.vendoring import VLLM_VERSION, patched_tree

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TREE_COMMANDS = {
    "patch": "apply the patches, or upgrade older ones",
    "check": "exit 0 only if the tree is fully patched",
    "diff": "print what the patches change",
    "revert": "restore the original files",
}


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args, vllm_flags = parser.parse_known_args(argv)
    if vllm_flags and args.command != "serve":
        parser.error(f"unrecognized arguments: {' '.join(vllm_flags)}")
    try:
        if args.command == "serve":
            _serve(vllm_flags, args.sdist)
        if args.command == "vendor":
            print(patched_tree(args.sdist).parent)
            return 0
        if args.command == "submit":
            megabytes = submit(args.folder, args.force) / 1e6
            print(f"{args.folder}: {megabytes:.1f} MB. Commit it as the root of a repository.")
            return 0
        if args.command == "doctor":
            from vllm_graft.doctor.report import doctor  # imports torch

            return doctor(_default_tree(), args.risky, args.json, args.time_limit)
        if args.command == "bench":
            from vllm_graft.bench.command import bench  # imports openai

            return bench(args)
        if not (tree := args.tree or _default_tree()):
            raise GraftError("vLLM is neither installed nor vendored; run `vllm-graft vendor`, or pass --tree")
        trees = [tree] if args.tree else patching.with_plugin(tree, required=args.command != "revert")
        if args.command == "patch":
            for each in trees:  # if the series does not fit one, none is written
                patching.check(each)
        return max(_edit_tree(args.command, each) for each in trees)
    except (GraftError, OSError) as error:
        is_locked = isinstance(error, OSError) and error.errno == errno.EROFS
        advice = "; work on a writable copy, or patch it when the image is built" if is_locked else ""
        print(f"vllm-graft: {error}{advice}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vllm-graft", description="Patch a frozen vLLM and serve current models.")
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser(
        "serve",
        help="serve a model over the OpenAI API",
        usage="%(prog)s [MODEL] [--sdist FILE] [vLLM flags]",
        description=f"MODEL is a folder or a Hugging Face name (default: {DEFAULT_MODEL}). "
        "Other flags, such as --host, --port, --dtype, -tp and --max-model-len, go to vLLM's server.",
        allow_abbrev=False,
    )
    vendor = commands.add_parser("vendor", help="unpack and patch the pinned vLLM; print its folder for PYTHONPATH")
    for command in (serve, vendor):
        command.add_argument("--sdist", type=Path, metavar="FILE", help=f"a local vllm-{VLLM_VERSION}.tar.gz")
    for name, summary in _TREE_COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary).add_argument(
            "--tree", type=Path, metavar="DIR", help="a vllm package folder (default: the installed, else the vendored)"
        )
    summary = "write a folder that the ModelHub platform can build offline"
    folder = commands.add_parser("submit", help=summary, description=summary)
    folder.add_argument("folder", type=Path, metavar="DIR")
    folder.add_argument("--force", action="store_true", help="replace an earlier submission in DIR")
    summary = "check and time every kernel on this device"
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    doctor.add_argument("--risky", action="store_true", help="also run what may hang a card until its host is reset")
    doctor.add_argument("--time-limit", type=float, default=180, metavar="SECONDS", help="for each check")
    summary = "replay an agent workload against an OpenAI-style server, and print ModelHub's score and gates"
    add_flags(commands.add_parser("bench", help=summary, description=summary))
    return parser


def _edit_tree(command: str, tree: Path) -> int:
    if command == "diff":
        sys.stdout.write(patching.diff(tree))
    elif command == "check":
        stale = patching.check(tree)
        print(f"{tree} is not fully patched: {', '.join(stale)}" if stale else f"{tree} is fully patched")
        return int(bool(stale))
    else:
        changed = patching.patch(tree) if command == "patch" else patching.revert(tree)
        print(f"{tree}: {len(changed)} files changed")
    return 0


def _installed_tree() -> Path | None:
    if tree := patching.installed("vllm"):
        return tree
    return next(COREX.glob("lib*/python3/dist-packages/vllm"), None)  # a build may lack the image's PYTHONPATH


def _default_tree() -> Path | None:
    return _installed_tree() or next(vendored_trees().glob(f"{VLLM_VERSION}/vllm"), None)


def _serve(flags: list[str], sdist: Path | None) -> None:
    if any(flag.partition("=")[0] == "--config" for flag in flags):
        raise GraftError("the server reads no --config file; give its flags on the command line")
    environment = dict(os.environ)
    installed = _installed_tree()
    if installed and patching.is_recorded(installed):
        if any(map(patching.check, patching.with_plugin(installed))):
            raise GraftError(f"{installed} has other patches than this release's; run `vllm-graft patch`")
    else:
        if installed:
            print(f"vllm-graft: {installed} is not patched, so the pinned source serves instead", file=sys.stderr)
        search_path = [str(patched_tree(sdist).parent), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))

    # vLLM takes the last --model, so one among the flags wins over the default.
    model, flags = (flags[0], flags[1:]) if flags and not flags[0].startswith("-") else (DEFAULT_MODEL, flags)
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model, *flags]
    os.execve(sys.executable, command, environment)
