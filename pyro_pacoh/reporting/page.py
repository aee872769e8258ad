"""A fit as one self-contained HTML page."""

import base64
import io
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from textwrap import dedent
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from .. import plots
from ..api.hyper import HyperPosterior
from ..bounds.certificate import certify
from ..bounds.losses import LossFunction
from ..diagnostics.checks.diagnosis import diagnose
from ..diagnostics.checks.examination import CannotCheckError, Examination
from ..diagnostics.checks.findings import Diagnosis, Finding
from ..diagnostics.density import evenly
from ..errors import InputError, PacohError
from ..plots.canvas import text
from ..posterior.posterior import Posterior
from ..posterior.scores import as_episodes
from ..runtime.isolation import chosen_seed
from ..runtime.jobs import run_jobs
from ..selection.comparison import ALONE, compare
from ..selection.references import unlearned
from ..tasks import Episodes, Tasks
from ..tasks.files import replacing

_THIS = "this prior"
_TASKS_IN_A_PICTURE, _TASKS_FOR_ONE_SPLIT, _ROWS_OF_A_REFERENCE = 200, 24, 10_000
_ROWS_OF_A_CURVE, _DOTS_AN_INCH = 500, 130

# Gives the text of an error as the page may show it.
Teller = Callable[[object], str]


@dataclass(frozen=True)
class _Picture:
    title: str
    caption: str
    draw: Callable[..., Any]


def report(
    posterior: HyperPosterior,
    path: str | os.PathLike[str],
    tasks: Tasks | None = None,
    *,
    held_out: Tasks | Episodes | None = None,
    folds: int | None = None,
    context_size: float | None = None,
    by: str = "random",
    loss: LossFunction | None = None,
    names: bool = False,
    seed: int | None = 0,
    executor: Executor | None = None,
    progress: bool = True,
) -> Diagnosis:
    """Write a page with the effects, the verdicts, the comparison and the plots of a fit.

    The page holds its pictures, runs no script and fetches nothing. The verdicts are returned.

    Args:
        tasks: the training tasks, for a loaded posterior. Without them the page is shorter.
        held_out: other tasks to judge the fit on. Without them it is repeated, with a third of the
            tasks held out.
        folds: cross-validate the comparison. By default only fewer than 24 tasks are, in 3 folds.
        names: show the labels of tasks. By default the page names none, though it shows their
            points.
        loss: that of the certificate, as in `certify`. The rest is as in `compare`.
    """
    path, seed, posterior = Path(path), chosen_seed(seed), posterior.with_tasks(tasks)
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path} cannot be written. Name a file in a folder that exists.")
    tasks, episodes = posterior.tasks, None
    if held_out is not None:
        episodes = as_episodes(held_out, context_size, by, seed)
        episodes = Episodes(*map(posterior.conformed, episodes))
    exam = Examination(posterior, episodes, True, seed)
    diagnosis = diagnose(exam, progress)
    judged: Posterior = posterior
    if episodes is None:  # the checks' refit serves the rest of the page too
        with suppress(CannotCheckError):
            judged, held_out = exam.judged
            episodes = as_episodes(held_out, context_size, by, seed)
    run: dict[str, Any] = {"by": by, "seed": seed, "executor": executor, "progress": progress}
    if tasks is None or episodes is None:
        comparison = _note("It needs the training tasks, of which there must be two or more.")
    elif judged is not posterior and (folds or len(tasks) < _TASKS_FOR_ONE_SPLIT):
        run |= {"folds": folds or 3, "context_size": context_size}
        comparison = _table(compare({_THIS: posterior}, tasks, **run))
    else:
        most = max(_TASKS_FOR_ONE_SPLIT, int(_ROWS_OF_A_REFERENCE / tasks.sizes.mean()))
        run["held_out"] = Episodes(
            *(evenly(part, min(most, _TASKS_IN_A_PICTURE)) for part in episodes)
        )
        comparison = _table(compare({_THIS: judged}, evenly(judged.tasks or tasks, most), **run))
    split = {"context_size": context_size, "by": by, "seed": seed}

    labelled = [each for each in (tasks, *(episodes or ())) if each is not None and not names]
    told = partial(_told, hidden={part for each in labelled for part in _label_parts(each)})
    keys = [] if names else list(posterior.schema.task_columns)
    jobs = [(each, told, keys) for each in _pictures(posterior, judged, episodes, by, names, seed)]
    schema = posterior.schema
    inputs = ", ".join(schema.x_columns[:3]) + ", …" * (len(schema.x_columns) > 3)
    inputs = inputs or ", ".join(column.name for column in schema.pooled)
    page = Template(files(__package__).joinpath("report.html").read_text("utf-8")).substitute(
        title=escape(f"A prior for {', '.join(schema.y_columns)} from {inputs or 'images'}"),
        description=escape(dedent(repr(posterior).removeprefix("HyperPosterior\n"))),
        headline=escape(diagnosis.headline),
        verdicts=_verdicts(diagnosis, told),
        effects=_effects(posterior, told, keys),
        comparison=comparison,
        certificate=_certificate(
            judged, held_out, judged is not posterior, told, loss=loss, **split
        ),
        summary=_table(posterior.summary()),
        pictures="\n".join(  # here, where the user's matplotlib style holds
            run_jobs(_figure, jobs, None, "pictures" if progress else None, is_local=True)
        ),
    )
    with replacing(path) as file:
        file.write(page.encode())
    return diagnosis


def _pictures(
    posterior: HyperPosterior,
    judged: Posterior,
    episodes: Episodes | None,
    by: str,
    names: bool,
    seed: int,
) -> Iterator[_Picture]:
    """`judged` is the fit that has not seen `episodes`."""
    tasks = posterior.tasks
    yield _Picture(
        "The effect of each input",
        "The average prediction for a new task, with the other columns as in the training rows.",
        partial(plots.effects, posterior),
    )
    if tasks is not None:
        yield _Picture("The tasks", "The training data.", partial(plots.tasks, tasks, names=names))
        yield _Picture(
            "Before the fit",
            "Functions that the model allows. They should span the data.",
            partial(plots.prior, posterior.leading.model, tasks, seed=seed),
        )
    yield _Picture(
        "The learned prior",
        "What a new task may look like before any of its points is seen.",
        partial(plots.prior, posterior, seed=seed),
    )
    yield _Picture("The run", "It should level off.", partial(plots.history, posterior))
    if tasks is not None:
        yield _Picture(
            "Shrinkage",
            "A posterior follows its task's points only as far as they are convincing.",
            partial(plots.shrinkage, posterior, names=names),
        )
    if episodes is not None:
        shown = Episodes(*(evenly(part, _TASKS_IN_A_PICTURE) for part in episodes))
        refit = "" if judged is posterior else " From a refit with a third of the tasks held out."
        yield _Picture(
            "Calibration",
            "Below the diagonal, predictions are overconfident." + refit,
            partial(plots.calibration, judged, shown, seed=seed),
        )
        both = {_THIS: judged, ALONE: unlearned(judged, seed)}
        count = max(_TASKS_FOR_ONE_SPLIT, int(_ROWS_OF_A_CURVE / shown.query.sizes.mean()))
        few = Episodes(*(evenly(part, count) for part in shown))
        yield _Picture(
            "What the prior is worth",
            "The score on held-out tasks as their context grows." + refit,
            partial(plots.learning_curve, both, few, by=by, seed=seed),
        )
        first = f"the held-out task {shown.context[0].label}" if names else "a held-out task"
        adapted = judged.adapt_many(shown.context[[0]])[0]
        yield _Picture(
            "A new task",
            f"The prediction for {first}." + refit,
            partial(plots.prediction, adapted, shown.query),
        )
    if tasks is not None:
        yield _Picture(
            "The training tasks' posteriors",
            "Each lies between the task's own points and the prior.",
            partial(plots.task_posteriors, posterior, most=6, names=names),
        )
    yield _Picture(
        "What the tasks taught",
        "In the model's units. Where the two agree, the tasks said little.",
        partial(plots.hyper_posterior, posterior, seed=seed),
    )


def _figure(picture: _Picture, told: Teller, keys: list[str]) -> str:
    """A picture that does not apply to this model or data leaves its reason in its place.

    An axis along one of the columns `keys` has no labels.
    """
    figure, image = Figure(), io.BytesIO()
    try:
        picture.draw(ax=figure)
    except PacohError as reason:
        return f"<figure><h3>{escape(picture.title)}</h3>{_note(told(reason))}</figure>"
    for axes in figure.axes:
        if axes.get_xlabel() in map(text, keys):
            axes.set_xticks([])
    figure.savefig(image, format="png", dpi=_DOTS_AN_INCH, metadata={"Software": None})
    source = "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
    return (
        f'<figure class="{"wide" if len(figure.axes) > 1 else ""}"><h3>{escape(picture.title)}</h3>'
        f'<img src="{source}" alt="{escape(picture.title)}">'
        f"<figcaption>{escape(picture.caption)}</figcaption></figure>"
    )


def _effects(posterior: HyperPosterior, told: Teller, keys: list[str]) -> str:
    """Without the rows and notes that name a level of one of the columns `keys`."""
    try:
        table = posterior.effects()
    except PacohError as reason:
        return _note(f"There are none to show. {told(reason)}")

    def is_open(words: str) -> bool:
        return not any(re.search(rf"(?<!\w){re.escape(key)}=", words) for key in keys)

    shown = table.loc[list(filter(is_open, table.index))]
    shown.attrs["notes"] = list(filter(is_open, table.attrs.get("notes", ())))
    return _table(shown)


def _certificate(
    posterior: Posterior,
    fresh: Tasks | Episodes | None,
    is_refit: bool,
    told: Teller,
    **options: Any,
) -> str:
    if fresh is None:
        return _note("A certificate needs held-out tasks.")
    try:
        certificate = certify(posterior, fresh, progress=False, **options)
    except PacohError as reason:
        return _note(f"There is no certificate. {told(reason)}")
    sentence, details = str(certificate).split("\n\n", 1)
    html = f"<p><strong>{escape(sentence)}</strong></p><pre>{escape(details)}</pre>"
    refit = "This is for a refit with some tasks held out. Give held-out tasks to certify this fit."
    return html + _note(refit) * is_refit


def _verdicts(diagnosis: Diagnosis, told: Teller) -> str:
    def message(finding: Finding) -> str:
        return told(finding.message) if finding.status == "skipped" else finding.message

    return "\n".join(
        f'<tr><td><span class="status {finding.status}">{finding.status}</span></td>'
        f"<th>{escape(name)}</th>"
        f"<td>{escape(message(finding))} <strong>{escape(finding.advice)}</strong></td></tr>"
        for name, finding in diagnosis.items()
    )


def _label_parts(tasks: Tasks) -> Iterator[str]:
    for label in tasks.labels if tasks.labelled else ():
        yield from map(str, label if isinstance(label, tuple) else [label])


def _told(reason: object, hidden: set[str]) -> str:
    """An error's text, unless one of the `hidden` labels may stand in it."""
    said = str(reason)
    if any(each in said and re.search(rf"(?<!\w){re.escape(each)}(?!\w)", said) for each in hidden):
        return "The reason names a task, so it is shown only with names=True."
    return said


def _table(table: pd.DataFrame) -> str:
    html = table.to_html(border=0, na_rep="–", float_format="{:.4g}".format, index_names=False)
    return f'<div class="scroll">{html}</div>' + "".join(map(_note, table.attrs.get("notes", ())))


def _note(words: object) -> str:
    return f'<p class="aside">{escape(str(words))}</p>'
