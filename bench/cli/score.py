"""`bench score`."""

import json
import math
from pathlib import Path

import click

from bench.cli import output
from bench.errors import BenchError


@click.command()
@click.argument("data")
@click.argument("predictions", type=output.ANY_PATH)
@click.option("--null-odds", type=output.ANY_PATH, help="Each question's odds of having no answer.")
@click.option(
    "--threshold",
    type=float,
    default=1.0,
    show_default=True,
    help="Null odds above this count as no answer. The default is the official script's.",
)
@click.option("--subset", is_flag=True, help="Score only the questions that have a prediction.")
def score(
    data: str, predictions: Path, null_odds: Path | None, threshold: float, subset: bool
) -> None:
    """Score SQuAD predictions, and print the official JSON.

    DATA is a SQuAD file, squad2:dev or synthetic:dev.
    """
    from bench.tasks.squad import scoring, sources

    if math.isnan(threshold):
        raise BenchError("--threshold is NaN. Give a number.")
    answers = scoring.read_predictions(predictions)
    odds = scoring.read_null_odds(null_odds) if null_odds else None
    questions = [q for q in sources.questions(data) if not subset or q.id in answers]
    if not questions:
        raise BenchError(f"No id in {predictions} is in {data}. Check that they belong together.")
    click.echo(json.dumps(scoring.score(questions, answers, odds, threshold), indent=2))
