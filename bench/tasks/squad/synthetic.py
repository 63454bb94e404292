"""Generates seeded SQuAD questions that a 2-layer encoder learns in under a hundred steps."""

import random

from bench.tasks.squad.data import Answer, Question

SIZES = {"train": 3840, "dev": 480}

_PLACES = ["mill", "bridge", "library", "tower", "harbour", "theatre", "market", "school"]
_FILLERS = [
    "Visitors come here in all seasons.",
    "Little else is known about it.",
    "It appears on several old maps, though not on all of them.",
    "The road that leads there is narrow.",
]
# Each fact is a sentence, the question that it answers, and the values that can fill its blank.
_FACTS = [
    ("It opened in {}.", "When did the {} open?", [str(year) for year in range(1850, 1990)]),
    (
        "Its doors are painted {}.",
        "What colour are the doors of the {}?",
        ["red", "green", "dark blue", "yellow", "white", "pale grey", "black"],
    ),
    (
        "The walls are made of {}.",
        "Which material was used for the {}?",
        ["brick", "granite", "oak", "steel and glass", "concrete", "limestone"],
    ),
    (
        "It stands near {}.",
        "Where is the {}?",
        ["Lisbon", "Oslo", "Buenos Aires", "Nairobi", "Cape Town", "Osaka", "Toronto"],
    ),
    (
        "It closes every {}.",
        "On what day is the {} shut?",
        ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
    ),
]


def generate(split: str) -> list[Question]:
    """Generate a split. As in SQuAD 2.0, a third of the questions have no answer."""
    rng = random.Random(f"synthetic-squad-{split}")
    return [_question(f"{split}-{n}", rng, answerable=n % 3 > 0) for n in range(SIZES[split])]


def _question(key: str, rng: random.Random, answerable: bool) -> Question:
    place = rng.choice(_PLACES)
    absent, *present = rng.sample(_FACTS, rng.randint(3, 5))
    asked = present[0] if answerable else absent
    sentences = [(sentence, rng.choice(values)) for sentence, _, values in present]
    sentences += [(filler, "") for filler in rng.sample(_FILLERS, rng.randint(0, 2))]
    rng.shuffle(sentences)
    context, answers = f"The old {place} is well known.", []
    for sentence, value in sentences:
        context += " "
        if sentence == asked[0]:
            answers.append(Answer(value, len(context) + sentence.index("{}")))
        context += sentence.format(value)
    return Question(key, asked[1].format(place), context, tuple(answers))
