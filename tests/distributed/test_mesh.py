"""What a rank holds and sends must grow as log N, and no group is made twice."""

import math
import os
from collections import Counter
from unittest.mock import patch

import numpy as np
import psutil
import torch
import torch.distributed as dist

from megatrain.distributed import tree
from megatrain.distributed.agreement import Ranks
from megatrain.distributed.mesh import Mesh, join_mesh
from megatrain.distributed.shards import Shard
from megatrain.optim.whole_matrices import WholeMatrices
from tests.ranks import run_on_ranks


def depth_of(rank):
    return 1 + depth_of(tree.parent_of(rank)) if rank else 0


def test_the_tree_joins_any_number_of_ranks_with_log_n_neighbours_and_hops():
    for size in [*range(1, 70), 3072, 4096]:
        edges = [(rank, child) for rank in range(size) for child in tree.children_of(rank, size)]
        assert sorted(edges) == sorted((tree.parent_of(rank), rank) for rank in range(1, size))
        neighbours = Counter(rank for edge in edges for rank in edge)
        assert max(0, *neighbours.values(), *map(depth_of, range(size))) <= math.ceil(math.log2(size))
        for rank in range(size):
            below = [each for child in tree.children_of(rank, size) for each in tree.subtree_of(child, size)]
            assert [rank, *below] == list(tree.subtree_of(rank, size))


def test_the_busiest_of_4096_ranks_holds_far_fewer_than_256_sockets():
    mesh = Mesh.data_parallel(Ranks(0, 4096), torch.device("cpu"), 8).split(2, 2, 4, expert=8)
    mesh.hybrid(16)
    groups = [mesh.world, *mesh.groups.values()]
    peers = {
        (each.members or range(4096))[child] for each in groups for child in tree.children_of(0, each.size)
    }
    watchdogs = tree.children_of(0, 4096)
    assert len(groups) > 10 and len(peers) == len(watchdogs) == 12


def connections():
    """This rank's, but for those of PyTorch's store."""
    store_port = int(os.environ["MASTER_PORT"])
    found = psutil.Process().net_connections("tcp")
    return sum(store_port not in (each.laddr.port, each.raddr.port) for each in found if each.raddr)


def groups():
    return sorted(map(dist.get_process_group_ranks, dist.distributed_c10d._world.pg_map))


def agree_in_every_way(ranks):
    own, everyone = ranks.rank, range(ranks.size)
    assert ranks.gather_integers([own, -own]) == [[rank, -rank] for rank in everyone]
    assert ranks.gather("é" * own) == ["é" * rank for rank in everyone]
    assert [each.tolist() for each in ranks.gather_objects(np.arange(own))] == [[*range(n)] for n in everyone]
    assert ranks.reduce_integers([own, -own - 1], "max") == [ranks.size - 1, -1]
    assert ranks.reduce_integers([own], "sum") == [sum(everyone)]
    assert [ranks.broadcast([own] * own, rank) for rank in everyone] == [[rank] * rank for rank in everyone]


def count_on_ten_ranks():
    world = join_mesh("cpu").world
    agree_in_every_way(world)
    sockets, before = connections(), tree.messages.copy()
    world.gather_integers([1])
    sent = (tree.messages - before)["sent"]

    mesh = join_mesh("cpu").split(tensor=2)
    for ranks in (mesh.data, mesh.replica):
        agree_in_every_way(ranks)
    assert mesh.data.gather(world.rank) == list(range(world.rank % 2, 10, 2))
    join_mesh("cpu").split(tensor=2).sharding(5)
    made = groups()

    replicated = {"w": Shard.whole(torch.ones(4, 6).bfloat16(), is_replica=world.rank > 0)}
    matrices = WholeMatrices(replicated, {"w": (4, 6)}, world, mesh.device)
    with patch.object(type(world), "exchange", autospec=True, side_effect=type(world).exchange) as exchange:
        matrices.transform(lambda _, matrix: 3 * matrix, replicated)
    assert all((box.values == 3).all() for box in replicated["w"].boxes)
    buffers = {each.data_ptr(): each.numel() for each in exchange.call_args.args[1].values()}
    return sockets, sent, made, sum(buffers.values())


def test_real_ranks_hold_and_send_only_what_the_tree_needs_and_muon_sends_replicas_one_buffer():
    sockets, sent, made, buffers = zip(*run_on_ranks(10, count_on_ten_ranks), strict=True)
    for rank in range(10):
        in_tree = {tree.parent_of(rank), *tree.children_of(rank, 10)} - {rank}
        in_ring = {(rank - 1) % 10, (rank + 1) % 10}  # On a CPU, gloo also has the device's all-reduce.
        assert (sockets[rank], sent[rank]) == (len(in_tree | in_ring), len(in_tree))
        pair = rank - rank % 2
        assert made[rank] == sorted([[*range(10)], [pair, pair + 1], [*range(rank % 2, 10, 2)]])
    assert sum(buffers) == 24
