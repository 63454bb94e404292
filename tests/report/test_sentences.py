"""Every note that analysis can make has words, and those words need only the note's figures."""

import ast
import inspect
from string import Formatter
from typing import get_args

from bench.analysis.notes import Kind, Note
from bench.report import sentences
from tests.commands import ROOT


def figures_needed(wording):
    if isinstance(wording, str):
        return {name for _, name, _, _ in Formatter().parse(wording) if name}
    return set(inspect.signature(wording).parameters)


def test_every_kind_has_a_wording():
    assert set(sentences._WORDING) == set(get_args(Kind))


def test_notes_are_made_with_the_figures_that_their_wording_takes():
    checked = 0
    for path in (ROOT / "bench/analysis").glob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and ast.unparse(call.func) == "Note.of":
                kind, given = call.args[0].value, {keyword.arg for keyword in call.keywords}
                needed = figures_needed(sentences._WORDING[kind])
                if None in given:  # the rest come from a dictionary
                    assert given - {None} < needed, kind
                else:
                    assert needed <= given if kind in sentences._REMEDIES else needed == given, kind
                checked += 1
    assert checked >= len(get_args(Kind))


def test_a_disturbance_is_worded_with_or_without_its_remedy():
    note = Note.of("unequal_throttling", a=0.0, b=0.504, counts_power_cap=False)
    cause = "The GPU was throttled unequally: 0% against 50% of the time"
    assert sentences.statement(note) == cause
    remedy = "Check its cooling or lock its clocks, and run again."
    assert sentences.sentence(note) == f"{cause}. {remedy}"


def test_a_note_inside_a_note_is_worded_and_braces_in_figures_stay_text():
    outer = Note.of("advice", metric="speed", advice=Note.of("stored_text", text="{metric}"))
    assert sentences.sentence(outer) == "speed: {metric}."
