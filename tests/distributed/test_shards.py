import math
import random

import torch

from megatrain.distributed.shards import Shard


def test_any_flat_range_is_a_few_boxes_that_cover_it_exactly():
    generator = random.Random(0)
    for _ in range(300):
        shape = tuple(generator.randint(1, 4) for _ in range(generator.randint(0, 4)))
        start, end = sorted(generator.randint(0, math.prod(shape)) for _ in range(2))
        whole, values = torch.arange(math.prod(shape)).view(shape), torch.full((end - start,), -1)
        shard = Shard.from_flat_range(shape, start, values)
        shard.fill_from(whole)
        assert values.tolist() == list(range(start, end))
        values.fill_(-1)
        for index, rows in enumerate(torch.atleast_1d(whole).split(2)):
            shard.fill_rows(2 * index, rows)
        assert values.tolist() == list(range(start, end))
        assert len(shard.boxes) <= max(1, 2 * len(shape) - 1)
