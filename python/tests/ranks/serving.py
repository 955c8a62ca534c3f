"""From a sharded module to ones that need no other rank."""

from harness import DEVICE, FOLDER, on_each_group
from model import assert_close, batches, inputs_of, pair, random_batch, train_both

from emberkv.torch import Publisher, Replica, freeze


@on_each_group
def every_rank_freezes_all_rows(team):
    sharded, local = pair(team)
    train_both(team, sharded, local, batches(2))
    frozen, inputs = freeze(sharded), inputs_of(random_batch())
    assert_close(frozen(frozen.route(inputs)), local(inputs))


@on_each_group
def a_replica_follows_all_ranks(team):
    sharded, local = pair(team)
    feed = FOLDER / f"feed-{team.size}-{team.always_routes}"
    publisher, inputs = Publisher(sharded, feed), inputs_of(random_batch())
    replica = Replica(publisher.publish(), device=DEVICE)
    for batch in batches(2):
        train_both(team, sharded, local, [batch])
        for module in (sharded, local):
            module.tables["item"].erase(batch["seen"][0][:9])
        assert replica.update(publisher.publish()) == 1
        assert_close(replica(inputs), local(inputs))
