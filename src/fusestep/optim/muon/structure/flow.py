"""Where each layer's output goes, as far as the source of `forward` shows.

The source is read and never run, so it needs no input and has no side effect. Every branch counts,
and whatever is not understood may pass any of its arguments on.
"""

import ast
import functools
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from .layers import expert_stacks, is_layer

# The layers whose outputs a value may hold, with no other layer in between.
Sources = frozenset[nn.Module | str]
INPUT = "the call's arguments"
_NOTHING: Sources = frozenset()
# These never call a module that they are given.
_INSPECTING = ("enumerate", "zip", "reversed", "len", "isinstance", "hasattr")
# The fields of transformers' outputs that show the model's insides, and are no predictions.
_INSIDES = ("hidden_states", "attentions", "past_key_values", "extract_features")
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Flow(NamedTuple):
    """Of one call."""

    returned: Sources  # or kept on the module, where the caller may fetch it
    consumed: Sources  # by a layer

    def on(self, arguments: Sources) -> "Flow":
        """The same flow, in the terms of a caller that passes these."""
        return Flow(*(s - {INPUT} | arguments if INPUT in s else s for s in self))


def _union(sets: Iterable[Sources]) -> Sources:
    return _NOTHING.union(*sets)


def _definition(method: Any) -> ast.FunctionDef | None:
    function = inspect.unwrap(method)
    return _parsed(function.__code__) if isinstance(function, FunctionType) else None


@functools.lru_cache(maxsize=1024)
def _parsed(code: Any) -> ast.FunctionDef | None:
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):  # typed at a prompt, or frozen
        return None
    is_method = isinstance(node, ast.FunctionDef) and node.name == code.co_name and node.args.args
    return node if isinstance(node, ast.FunctionDef) and is_method else None


class Flows:
    """The flow of each module of one model, read once."""

    def __init__(self) -> None:
        self.unread: set[nn.Module] = set()  # those whose source says nothing of their layers
        self.summed: set[nn.Module | str] = set()  # whose output is added to another's
        self._known: dict[tuple[nn.Module, str], Flow] = {}

    def of(self, module: nn.Module, method: str = "forward") -> Flow:
        if (module, method) not in self._known:
            self._known[module, method] = Flow(frozenset({INPUT}), _NOTHING)  # if it recurses
            self._known[module, method] = self._read(module, method)
        return self._known[module, method]

    def _read(self, module: nn.Module, method: str) -> Flow:
        if is_layer(module):
            return Flow(frozenset({module}), frozenset({INPUT}))
        flow = Flow(frozenset({INPUT}), _NOTHING)
        # The nearest definition counts, unless it hands over to its base class's.
        definitions = [vars(kind)[method] for kind in type(module).__mro__ if method in vars(kind)]
        if any(module.children()):
            flow = self.through(module, method, definitions)
        if expert_stacks(module):
            return Flow(flow.returned | {module}, flow.consumed)
        return flow

    def through(self, module: nn.Module, method: str, definitions: list[Any]) -> Flow:
        """By the first of these definitions of the method. The others are its base classes'."""
        if definitions and definitions[0] is nn.Sequential.forward:
            return self.in_turn(module, frozenset({INPUT}))  # type: ignore[arg-type]
        is_abstract = not definitions or definitions[0] is nn.Module.forward
        definition = None if is_abstract else _definition(definitions[0])
        if definition is not None:
            flow = _Reader(self, module, definition, method, definitions[1:]).flow()
            if method != "forward" or flow.returned != {INPUT} or flow.consumed:
                return flow
        if method == "forward":
            self.unread.add(module)
        children = [self.of(child) for child in module.children()]
        returned = _union(child.returned for child in children) | {INPUT}
        return Flow(returned, _union(child.consumed for child in children))

    def in_turn(self, modules: Iterable[nn.Module], value: Sources) -> Flow:
        consumed = _NOTHING
        for module in modules:
            flow = self.of(module).on(value)
            value = flow.returned
            consumed |= flow.consumed
        return Flow(value, consumed)


class _Reader:
    """Follows the values of one method's variables, a statement at a time."""

    def __init__(
        self,
        flows: Flows,
        module: nn.Module,
        definition: ast.FunctionDef,
        method: str,
        inherited: list[Any],
    ) -> None:
        self.flows = flows
        self.module = module
        self.definition = definition
        self.method = method
        self.inherited = inherited
        self.self_name = definition.args.args[0].arg
        self.values: dict[str, Sources] = defaultdict(frozenset)
        for node in ast.walk(definition.args):
            if isinstance(node, ast.arg) and node.arg != self.self_name:
                self.values[node.arg] = frozenset({INPUT})
        # The submodules that a variable may stand for.
        self.modules: dict[str, list[nn.Module]] = {self.self_name: [module]}
        self.returned = _NOTHING
        self.consumed = _NOTHING

    def flow(self) -> Flow:
        self._run(self.definition.body)
        return Flow(self.returned | self.values[self.self_name], self.consumed)

    def _run(self, statements: Iterable[ast.AST]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets=targets, value=value):
                    sources = self._value(value)
                    modules = self._submodules(value)
                    for target in targets:
                        self._assign(target, sources, modules)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self._assign(target, self._value(value), self._submodules(value))
                case ast.AugAssign(target=ast.Name() as target, op=ast.Add(), value=value):
                    self._add_to(target, self._sum(self._value(target), self._value(value)))
                case ast.AugAssign(target=target, value=value):
                    self._add_to(target, self._value(value))
                case ast.Expr(value=ast.Call(func=function, args=args) as call):
                    # Only an effect can be meant, as with `outputs.append(x)` or `record(log, x)`.
                    sources = self._value(call)
                    for changed in (function, *args[:1]):
                        self._add_to(changed, sources)
                case ast.Return() | ast.Expr():
                    self.returned |= self._value(statement)
                case ast.If(
                    test=ast.UnaryOp(op=ast.Not(), operand=ast.Name(id="return_dict")),
                    body=[*_, ast.Return()],
                ):
                    self._run(statement.orelse)  # transformers' same outputs, without their names
                case ast.If(body=body, orelse=orelse):
                    self._either(body, orelse)
                case ast.For(target=target, iter=items, body=body, orelse=orelse):
                    self._loop(target, items, body)
                    self._run(orelse)
                case ast.While(body=body):
                    self._either(body * 2, [])
                case ast.With(body=body):
                    self._run(body)
                case ast.Try(body=body, handlers=handlers, orelse=orelse, finalbody=last):
                    self._run(body)
                    self._either(orelse, *(handler.body for handler in handlers))
                    self._run(last)
                case ast.Match(cases=cases):
                    self._either([], *(case.body for case in cases))
                case ast.FunctionDef(name=name):
                    self.values[name] = self._value(statement)

    def _either(self, *branches: list[ast.stmt]) -> None:
        before = self.values
        after: dict[str, Sources] = defaultdict(frozenset)
        for branch in branches:
            self.values = defaultdict(frozenset, before)
            self._run(branch)
            for name, sources in self.values.items():
                after[name] |= sources
        self.values = after

    def _loop(self, target: ast.expr, items: ast.expr, body: list[ast.stmt]) -> None:
        sources = self._value(items)
        members = self._members(items)
        if members and self._is_whole_list(items):
            for member in members:
                self._assign(target, sources, [member])
                self._run(body)
            return
        self._assign(target, sources, members)
        self._run(body * 2)  # the second pass sees what the first has left

    def _is_whole_list(self, items: ast.expr) -> bool:
        match items:
            case ast.Call(func=ast.Name(id="enumerate"), args=[inner]):
                return self._is_whole_list(inner)
        return isinstance(items, ast.Attribute) and len(self._submodules(items)) == 1

    def _assign(self, target: ast.expr, sources: Sources, modules: list[nn.Module]) -> None:
        match target:
            case ast.Name(id=name):
                self.values[name] = sources
                self.modules[name] = modules
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                for each in targets:
                    self._assign(each, sources, modules)
            case _:
                self._add_to(target, sources)

    def _add_to(self, target: ast.expr, sources: Sources) -> None:
        """The variable at the root of `target` holds these too."""
        match target:
            case ast.Name(id=name):
                self.values[name] |= sources
            case ast.Attribute(value=inner) | ast.Subscript(value=inner) | ast.Starred(value=inner):
                self._add_to(inner, sources)
            case ast.Call(func=inner):
                self._add_to(inner, sources)

    def _submodules(self, node: ast.expr) -> list[nn.Module]:
        """Those that an expression may stand for."""
        match node:
            case ast.Name(id=name):
                return self.modules.get(name, [])
            case ast.Attribute(value=inner, attr=name):
                children = (pair for m in self._submodules(inner) for pair in m.named_children())
                return [child for key, child in children if key == name]
            case ast.Subscript(value=inner, slice=ast.Slice()):
                return self._submodules(inner)
            case ast.Subscript(value=inner, slice=index):
                return [m for owner in self._submodules(inner) for m in _indexed(owner, index)]
        return []

    def _members(self, items: ast.expr) -> list[nn.Module]:
        """Of the containers that a loop goes over, perhaps through `zip` or `.values()`."""
        if isinstance(items, ast.Call):
            parts = [getattr(items.func, "value", items.func), *items.args]
            return [member for part in parts for member in self._members(part)]
        containers = [m for m in self._submodules(items) if isinstance(m, CONTAINERS)]
        return [member for container in containers for member in container.children()]

    def _value(self, node: ast.AST) -> Sources:
        match node:
            case ast.Name(id=name) if name != self.self_name:
                return self.values[name]
            case ast.Attribute(attr="shape" | "size" | "dtype" | "device"):
                return _NOTHING
            case ast.Attribute(value=inner, attr="weight") if layers := self._layers(inner):
                return frozenset(layers)
            case ast.Attribute(value=ast.Name(id=self.self_name)):
                return self.values[self.self_name]
            case ast.Call(func=ast.Name(id=name), args=args) if name in _INSPECTING:
                return _union(map(self._value, args))
            case ast.Call():
                return self._call(node)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return self._sum(self._value(left), self._value(right))
            case ast.IfExp(body=body, orelse=orelse):
                return self._value(body) | self._value(orelse)
            case ast.NamedExpr(target=target, value=value):
                self._assign(target, self._value(value), self._submodules(value))
                return self._value(target)
        for loop in getattr(node, "generators", ()):
            self._assign(loop.target, self._value(loop.iter), self._members(loop.iter))
        children = (c for c in ast.iter_child_nodes(node) if not isinstance(c, ast.comprehension))
        return _union(map(self._value, children))

    def _sum(self, left: Sources, right: Sources) -> Sources:
        if left and right and left != right:
            self.flows.summed |= left | right
        return left | right

    def _layers(self, node: ast.expr) -> list[nn.Module]:
        return list(filter(is_layer, self._submodules(node)))

    def _call(self, call: ast.Call) -> Sources:
        keywords = call.keywords
        if isinstance(call.func, ast.Name) and "Output" in call.func.id:
            keywords = [k for k in keywords if not (k.arg or "").endswith(_INSIDES)]
        passed = [*call.args, *(keyword.value for keyword in keywords)]
        arguments = _union(map(self._value, passed))
        if flows := self._callees(call.func):
            flows = [flow.on(arguments) for flow in flows]
            self.consumed |= _union(flow.consumed for flow in flows)
            return _union(flow.returned for flow in flows)
        # A function that is given a submodule or a method may call it, as `checkpoint` does.
        flows = [
            flow.on(arguments)
            for node in passed
            if self._submodules(node) != [self.module]
            for flow in self._callees(node)
        ]
        self.consumed |= _union(flow.consumed for flow in flows)
        # One that is given a layer's weight, such as a linear loss, stands in for the layer.
        for node in passed:
            match node:
                case ast.Attribute(value=inner, attr="weight") if layers := self._layers(inner):
                    self.consumed |= arguments.difference(layers)
                    return frozenset(layers)
        return arguments | self._value(call.func) | _union(flow.returned for flow in flows)

    def _callees(self, function: ast.expr) -> list[Flow]:
        if modules := self._submodules(function):
            return [self.flows.of(module) for module in modules]
        match function:
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr=self.method):
                return [self.flows.through(self.module, self.method, self.inherited)]
            case ast.Attribute(value=inner, attr=method):
                owners = [m for m in self._submodules(inner) if _has_method(m, method)]
                return [self.flows.of(owner, method) for owner in owners]
        return []


def _has_method(module: nn.Module, name: str) -> bool:
    """Not a property or a static method, which are like any other function."""
    return isinstance(inspect.getattr_static(type(module), name, None), FunctionType)


def _indexed(container: nn.Module, index: ast.expr) -> list[nn.Module]:
    try:
        return [container[ast.literal_eval(index)]]  # type: ignore[index]
    except (ValueError, TypeError, LookupError):  # known only when it runs, or in a dead branch
        return list(container.children())
