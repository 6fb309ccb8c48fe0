"""A pipeline that waits for another, and reports where its stages ran."""

import time

import ray
import ray.data


def whereabouts(batch):
    context = ray.get_runtime_context()
    memory = context.get_assigned_resources()["memory"]
    return {"node": [context.get_node_id()], "memory": [memory]}


class Model:
    def __call__(self, batch):
        node = ray.get_runtime_context().get_node_id()
        return batch | {"actor_node": [node] * len(batch["node"])}


def pipeline(meeting):
    meeting.joinpath(ray.get_runtime_context().get_node_id()).touch()
    while len(list(meeting.iterdir())) < 2:
        time.sleep(0.05)
    rows = ray.data.range(2, override_num_blocks=2).map_batches(whereabouts)
    pool = ray.data.ActorPoolStrategy(size=1)
    return rows.map_batches(Model, num_cpus=0.5, compute=pool).take_all()
