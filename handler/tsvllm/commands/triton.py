"""`tsvllm triton import` and `tsvllm triton export`."""

import argparse
import shlex
import sys
from pathlib import Path

from tsvllm.commands.table import plain
from tsvllm.config import dump_config, load_target
from tsvllm.config.loader import require_engine
from tsvllm.errors import ConfigError

FORMS = ("vllm", "python", "ensemble")


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    about = "move models from and to Triton Inference Server"
    triton = commands.add_parser("triton", help=about, description=about)
    actions = triton.add_subparsers(dest="action", required=True, metavar="ACTION")

    about = "write a YAML for each model of Triton's vLLM backend"
    parser = actions.add_parser("import", help=about, description=about)
    parser.add_argument("repository", type=Path, help="a Triton model repository")
    parser.add_argument(
        "-o", "--out", type=Path, default=Path(), help="the folder for NAME.yaml (default: here)"
    )
    parser.add_argument("--force", action="store_true", help="replace a NAME.yaml that differs")
    parser.set_defaults(run=_import)

    about = "write a model repository that Triton loads"
    parser = actions.add_parser("export", help=about, description=about)
    parser.add_argument("config", help="a YAML file, a model id or a model folder")
    parser.add_argument("dir", type=Path, help="the repository; other models in it stay")
    parser.add_argument(
        "--as",
        dest="form",
        choices=FORMS,
        default="python",
        help="for Triton's vLLM backend, as one Python-backend model (default), or as three steps",
    )
    parser.add_argument("--name", help="the model's name (default: its first served name)")
    parser.set_defaults(run=_export)


def _import(args: argparse.Namespace) -> int:
    from tsvllm.triton.repository.importer import Importer, OtherBackend, model_folders

    imported = failed = 0
    for folder in model_folders(args.repository):
        target = args.out / f"{folder.name}.yaml"
        try:
            importer = Importer(folder)
            config, notes = importer.run(), importer.notes
            # A line break in a note, from someone's file, must not end its YAML comment.
            comments = "".join(f"# {plain(note)}\n" for note in notes)
            _save(target, comments + dump_config(config), args.force)
        except OtherBackend as reason:
            print(plain(f"{folder.name}: not imported: {reason}"))
        except (ConfigError, OSError) as error:
            print(f"tsvllm: {error}", file=sys.stderr)
            failed += 1
        else:
            _report(f"{folder.name}: wrote {target}", notes)
            imported += 1
    if not imported and not failed:
        raise ConfigError(f"{args.repository} holds no model of Triton's vLLM backend")
    return ConfigError.exit_code if failed else 0


def _save(target: Path, text: str, force: bool) -> None:
    if target.exists() and target.read_bytes() != text.encode() and not force:
        raise ConfigError(f"{target} exists and differs; use --force, or another --out")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(text.encode())


def _export(args: argparse.Namespace) -> int:
    from tsvllm.triton.repository.exporter import export

    config = require_engine(load_target(args.config))
    name = config.name if args.name is None else args.name
    notes = export(config, args.dir, args.form, name)
    _report(f"{name}: wrote the {args.form} form to {args.dir}", notes)
    print(f"Serve it with: tritonserver --model-repository {shlex.quote(str(args.dir.resolve()))}")
    return 0


def _report(heading: str, notes: list[str]) -> None:
    print(plain(heading))
    for note in notes:
        print(f"  - {plain(note)}")
