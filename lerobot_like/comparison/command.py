"""From folders to compare.json, report.html and a summary on the console."""

from pathlib import Path
from typing import Any

from lerobot_like.comparison import page
from lerobot_like.comparison.groups import group_results
from lerobot_like.comparison.results import Result, read_result
from lerobot_like.errors import InputError
from lerobot_like.runs.folder import RunFolder
from lerobot_like.runs.report.runs import read_runs
from lerobot_like.utils import console, files
from lerobot_like.utils.console import log

FORMAT_VERSION = 1
MAX_GROUPS = 256
_JSON_FILE, _REPORT_FILE = "compare.json", "report.html"
_AUTO_ORDER = ("pc_success", "avg_sum_reward", "action_error", "val_action_error", "loss")
_MAX_PRINTED = 15
_MAX_PRINTED_TASKS = 50


class NothingToCompare(InputError):
    """No folder has the score."""


def check_output_dir(folder: Path) -> None:
    """Only an earlier comparison may be replaced."""
    files.check_can_create(folder, "--output_dir")
    if RunFolder(folder).holds_run():
        raise InputError(f"{folder} holds a run. Choose another --output_dir.")
    if (folder / _REPORT_FILE).exists() and not page.is_comparison(folder / _REPORT_FILE):
        raise InputError(f"{folder / _REPORT_FILE} exists and is not a comparison. Choose another --output_dir.")


def compare(folders: list[Path], metric: str, output_dir: Path) -> None:
    from lerobot_like.comparison.verdict import judge  # It imports scipy.

    runs = read_runs([RunFolder(folder) for folder in folders], with_videos=False)
    results = [read_result(run, folder) for run, folder in zip(runs, folders, strict=True)]
    metric = _choose_metric(results, metric)
    groups = group_results([result for result in results if metric in result.scores], metric)
    if len(groups) > MAX_GROUPS:
        raise InputError(f"the runs form {len(groups)} groups, and at most {MAX_GROUPS} are compared. List fewer.")
    content = judge(groups, metric)
    if unscored := [result.run.name for result in results if metric not in result.scores]:
        content["warnings"].insert(0, f"these are left out, as they have no {metric}: {', '.join(unscored)}.")

    files.write_json(output_dir / _JSON_FILE, {"format_version": FORMAT_VERSION, **content})
    page.write_page(groups, content, output_dir / _REPORT_FILE)
    for warning in content["warnings"]:
        log.warning(warning)
    console.echo(_summary(content))
    log.info(f"see {output_dir / _REPORT_FILE}")


def _choose_metric(results: list[Result], asked: str) -> str:
    present = dict.fromkeys(metric for result in results for metric in result.scores)
    if not present:
        raise NothingToCompare(
            "no run has a score yet. Evaluate with --env.type, or validate with --dataset.eval_split."
        )
    if asked != "auto" and asked not in present:
        raise NothingToCompare(f"no run has {asked}. Set --metric to one of: {', '.join(present)}.")
    if asked != "auto":
        return asked
    # Runs that have only their training loss so far do not decide.
    scored = [result for result in results if result.scores.keys() - {"loss"}] or results
    scored = [result for result in scored if result.scores]
    shared = [metric for metric in _AUTO_ORDER[:-1] if all(metric in result.scores for result in scored)]
    if not shared and present.keys() != {"loss"}:
        raise InputError(f"the runs share no score. Choose one with --metric: {', '.join(present)}.")
    return shared[0] if shared else "loss"


def _summary(content: dict[str, Any]) -> str:
    groups = page.best_first(content)[:_MAX_PRINTED]
    title = page.metric_title(content)
    width = max(len(title), *(len(group["name"]) for group in groups))
    lines = [f"{title:<{width}}  runs  {'mean':>9}  95% interval"]
    for group in groups:
        interval = page.format_interval(group["ci95"])
        lines.append(f"{group['name']:<{width}}  {group['n_runs']:>4}  {group['mean']:>9.4g}  {interval}")
    if len(content["groups"]) > len(groups):
        lines.append(f"and {len(content['groups']) - len(groups)} more groups")
    if tasks := page.tasks_to_show(content, _MAX_PRINTED_TASKS):
        lines.append("each task, for the groups in that order:")
    for task in tasks:
        means = [group.get("per_task", {}).get(task, {}).get("mean") for group in groups]
        lines.append("".join(f"{'' if mean is None else f'{mean:.4g}':>9}" for mean in means) + f"  {task[:100]!r}")
    for pair in page.pairs_to_show(content, _MAX_PRINTED):
        evidence = "" if pair["p_value"] is None else f" (p = {pair['p_value']:.2g}, {pair['test']})"
        lines.append(pair["verdict"] + evidence)
    return "\n".join(lines)
