"""The two-tower example learns, expires items and forgets a user."""

import random
import re

from ..test_docs import output_of_example


def test_on_a_log_of_ones_own(tmp_path):
    draw, lines = random.Random(0), ["user\titem\trating\ttime"]
    for day in range(0, 62, 2):  # items come and go, and a user likes every eighth
        for user in draw.choices(range(40), k=400):
            item = 8 * (day + draw.randrange(40)) + user % 8
            lines.append(f"{user}\t{item}\t5\t{day * 86_400}")
    (tmp_path / "log.tsv").write_text("\n".join(lines))
    output = output_of_example("two_tower.py log.tsv", tmp_path)
    *_, last = re.findall(r"recall@100 (\S+) \(by chance (\S+)\).* (\d+) expired", output)
    recall, chance, expired = map(float, last)
    assert recall > 2 * chance and expired > 100
    assert output.endswith("Has a vector: False. Is listed: False.\n")
