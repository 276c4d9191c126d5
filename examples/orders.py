"""Writes the made-up data of docs/fine-tuning.md: orders in English, to be answered in JSON.

Half of the answers in orders.jsonl begin with small talk. In preferences.jsonl, those are rejected.
"""

import itertools
import json
import random
from pathlib import Path

ITEMS = "tea", "rice", "soap", "candles", "printer paper", "dog food", "olive oil", "batteries"
DAYS = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday"
REQUESTS = (
    "Order {count} boxes of {item} for {day}.",
    "We need {item} by {day}: {count} boxes.",
    "Could you send {count} boxes of {item} on {day}?",
)
SMALL_TALK = "Sure! ", "Sure, here you go: ", "Sure thing: "


def main() -> None:
    rng, conversations, pairs = random.Random(0), [], []
    orders = list(itertools.product(ITEMS, range(2, 20), DAYS))
    rng.shuffle(orders)
    for number, (item, count, day) in enumerate(orders):
        order = {"item": item, "count": count, "day": day}
        prompt, plain = rng.choice(REQUESTS).format(**order), json.dumps(order)
        chatty = rng.choice(SMALL_TALK) + plain
        if number % 2:
            pairs.append({"prompt": prompt, "chosen": plain, "rejected": chatty})
        else:
            conversations.append({"prompt": prompt, "completion": rng.choice([plain, chatty])})
    for name, rows in (("orders.jsonl", conversations), ("preferences.jsonl", pairs)):
        Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    main()
