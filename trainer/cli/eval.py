"""`meshmoe eval`: scores a checkpoint or a Hugging Face model, in any layout."""

import json
from collections.abc import Sequence

from meshmoe.trainer.arguments import Parser, at_least, local_path, path_or_url, path_string
from meshmoe.trainer.cli.show import show_config
from meshmoe.trainer.compose.app import App
from meshmoe.trainer.display import printable, table
from meshmoe.trainer.errors import UserError
from meshmoe.trainer.files import replace_file, writing_to
from meshmoe.trainer.run.scoring import Scores, Tasks, check_and_score, inherited_settings


def main(argv: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(
        prog="meshmoe eval",
        usage="%(prog)s PATH [group=preset] [section.key=value] [flags]",
        description="Score a model: its loss on the evaluation data, and lm-eval's tasks.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    path = "a checkpoint, a run's folder for its newest, or a Hugging Face name or folder"
    add("path", type=path_or_url, metavar="PATH", help=path)
    add("--tasks", metavar="A,B", help="lm-eval's tasks. It needs the extra `eval`")
    add("--limit", type=at_least(1), metavar="N", help="score only each task's first N examples")
    add("--num-fewshot", type=at_least(0), metavar="N", help="default: each task's own")
    add("--include-path", type=path_string, metavar="DIR", help="a folder of your own tasks")
    add("--json", type=local_path, metavar="FILE", help="write the scores there too")
    args, overrides = parser.parse_known_args(list(argv))
    tasks = None
    if args.tasks is not None:
        names = [name.strip() for name in args.tasks.split(",") if name.strip()]
        tasks = Tasks(names, args.limit, args.num_fewshot, args.include_path)
    elif args.limit or args.include_path or args.num_fewshot is not None:
        raise UserError("--limit, --num-fewshot and --include-path have no effect without --tasks.")
    if args.json and args.json.is_dir():
        raise UserError(f"--json: {args.json} is a folder. Name a file.")
    if args.json and not args.json.absolute().parent.is_dir():
        raise UserError(f"--json: {args.json.parent} is not a folder.")

    app = App("eval", overrides, fallbacks=lambda explicit: inherited_settings(args.path, explicit))
    if show_config(app):
        return 0
    if (scores := check_and_score(app.config(), tasks)) is None:  # under a launcher, not rank 0
        return 0
    print(*_lines(scores), sep="\n")
    if args.json:
        with writing_to(args.json.parent):
            replace_file(args.json, f"{json.dumps(scores, indent=1)}\n".encode())
    return 0


def _lines(scores: Scores) -> list[str]:
    def shown(value: object) -> str:
        return f"{value:.4f}" if isinstance(value, float) else json.dumps(value)

    rows = [(key, shown(value)) for key, value in scores.items() if key.startswith("eval_")]
    for task, metrics in scores.get("tasks", {}).items():
        rows += [
            (f"{task} {key.removesuffix(',none')}", shown(value))
            for key, value in metrics.items()
            if "," in key and not isinstance(value, str)
        ]
    lines = list(table(rows, "lr")) if rows else []
    for prompt, answer in scores.get("answers", {}).items():
        lines += [f"prompt   {printable(prompt)}", f"answer   {printable(answer)}"]
    return lines
