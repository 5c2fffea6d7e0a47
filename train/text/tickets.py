"""Generates support tickets for an online shop.

They have what makes label sets useful: some labels come together, some never do, and some wording fits several labels.
"""

import random

_WORDINGS = {
    "late delivery": (
        "my {item} is {days} days late",
        "the {item} was promised for {day} and only came today",
        "the courier keeps postponing the {item}",
        "shipping the {item} is taking far too long",
    ),
    "lost parcel": (
        "tracking says delivered but there is no {item}",
        "the courier cannot find the parcel with my {item}",
        "the {item} vanished at the depot on {day}",
    ),
    "damaged item": (
        "the {item} arrived cracked",
        "the box was crushed and the {item} is dented",
        "the {item} broke after {days} days",
        "there is a deep scratch on the {item}",
    ),
    "wrong item": (
        "I ordered a {item} and got something else",
        "the {item} came in the wrong colour",
        "you sent a different model of {item}",
    ),
    "refund": ("I want my money back", "please return the {price} euros", "when will I be reimbursed"),
    "replacement": ("please send another one", "can you exchange it", "I would like a new one by {day}"),
    "billing": (
        "I was charged twice for the {item}",
        "the invoice shows {price} euros too much",
        "there is a payment from {day} that I do not recognise",
    ),
    "subscription": (
        "I want to end my membership",
        "my plan renewed itself on {day}",
        "how do I pause the monthly box",
    ),
    "login": ("my password is not accepted", "the sign-in code never comes", "I am locked out since {day}"),
    "app fault": (
        "the app crashes at the checkout",
        "the page for the {item} stays blank",
        "the basket freezes since the update on {day}",
    ),
}
_VAGUE_WORDINGS = {
    ("late delivery", "lost parcel"): ("I still do not have my {item}", "where is the {item} I ordered on {day}"),
    ("damaged item", "wrong item"): ("the {item} is not as it should be", "I cannot use this {item}"),
    ("refund", "replacement"): ("I am sending it back", "please put this right"),
    ("billing", "subscription"): ("why did {price} euros leave my account again",),
    ("login", "app fault"): ("I cannot get to my orders", "nothing happens when I open my account"),
}
# Each main problem, with the labels that may come with it. One of each list is drawn; None adds nothing.
_COMPANIONS: dict[str, tuple[tuple[str | None, ...], ...]] = {
    "late delivery": (("refund", None, None), ("damaged item", None, None, None)),
    "lost parcel": (("refund", "replacement", None),),
    "damaged item": (("refund", "replacement", "replacement", None),),
    "wrong item": (("refund", "replacement", "replacement", None), ("billing", None, None, None)),
    "billing": (("refund", None), ("app fault", None, None, None)),
    "subscription": (("billing", None), ("login", None, None, None)),
    "login": (("app fault", None, None),),
    "app fault": (),
}
_ITEMS = ("kettle", "lamp", "phone", "chair", "monitor", "blender", "printer", "bicycle", "camera", "mirror", "desk")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
_OPENINGS = ("", "", "Hello.", "Good morning.", "Second attempt.")
_CLOSINGS = ("", "", "Thanks.", "Please help.", "This is urgent.")
_VAGUE_SHARE = 0.3
_UNSPOKEN_SHARE = 0.15
_NUMBERED_SHARE = 0.7


def generate_tickets(rows: int, seed: int = 0) -> tuple[list[str], list[list[str]]]:
    """Independent tickets: their texts, and each one's label names."""
    generator = random.Random(seed)
    tickets = [_ticket(generator) for _ in range(rows)]
    return [text for text, _ in tickets], [labels for _, labels in tickets]


def _ticket(generator: random.Random) -> tuple[str, list[str]]:
    problem = generator.choice(list(_COMPANIONS))
    companions = [label for options in _COMPANIONS[problem] if (label := generator.choice(options))]
    spoken = [problem, *(label for label in companions if generator.random() > _UNSPOKEN_SHARE)]
    details = {
        "item": generator.choice(_ITEMS),
        "day": generator.choice(_DAYS),
        "days": generator.randint(2, 20),
        "price": generator.randint(5, 200),
    }
    clauses = [_wording(label, generator).format(**details) for label in spoken]
    sentences = [f"{clause[0].upper()}{clause[1:]}." for clause in clauses]
    # Numbers keep most tickets distinct, as the command warns of texts that are in two splits. If all had one, a ticket
    # that someone types would be unlike any training row.
    if generator.random() < _NUMBERED_SHARE:
        sentences.append(f"Case {generator.randrange(1_000_000)}.")
    text = " ".join([generator.choice(_OPENINGS), *sentences, generator.choice(_CLOSINGS)]).strip()
    return text, sorted([problem, *companions])


def _wording(label: str, generator: random.Random) -> str:
    vague = next(wordings for labels, wordings in _VAGUE_WORDINGS.items() if label in labels)
    return generator.choice(vague if generator.random() < _VAGUE_SHARE else _WORDINGS[label])
