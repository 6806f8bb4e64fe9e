"""Puts a graph's nodes in batches, so that onnxruntime is called as seldom as possible."""

from collections.abc import Callable, Iterator, Sequence

from onnx import GraphProto, NodeProto


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def within(node: NodeProto) -> Iterator[NodeProto]:
    """The node, and all those of its subgraphs."""
    yield node
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from within(inner)


def names_read(nodes: Sequence[NodeProto]) -> list[str]:
    """Those that the nodes and their subgraphs take from outside."""
    read = []
    for node in nodes:
        read += node.input
        for graph in subgraphs(node):
            own = {value.name for value in (*graph.input, *graph.initializer)}
            own.update(name for inner in graph.node for name in inner.output)
            used = [*names_read(graph.node), *(value.name for value in graph.output)]
            read += [name for name in used if name not in own]
    made = {name for node in nodes for name in node.output}
    return [name for name in dict.fromkeys(read) if name and name not in made]


def batches(
    nodes: Sequence[NodeProto],
    is_ours: Callable[[NodeProto], bool],
    may_update: Callable[[NodeProto], bool],
) -> list[list[NodeProto]]:
    """Those at even places are onnxruntime's. Each node is in the first that it can be in.

    A node that updates in place keeps its order with all others that use such a node's values,
    since any of those may be one array under two names.
    """
    updating = [node for node in nodes if may_update(node)]
    mutable = {name for node in updating for name in (*names_read([node]), *node.output)}
    result: list[list[NodeProto]] = []
    made_in: dict[str, int] = {}
    last_update = last_use = 0
    for node in nodes:
        read = names_read([node])
        uses_mutable = not mutable.isdisjoint(read)
        place = max((made_in.get(name, 0) for name in read), default=0)
        if uses_mutable:
            place = max(place, last_use if may_update(node) else last_update)
        if place % 2 != is_ours(node):
            place += 1
        if uses_mutable:
            last_use = max(last_use, place)
            last_update = place if may_update(node) else last_update
        made_in.update(dict.fromkeys(node.output, place))
        result += [[] for _ in range(place + 1 - len(result))]
        result[place].append(node)
    return result
