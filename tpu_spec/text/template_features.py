"""What a chat template expects, as far as its syntax shows."""

from typing import NamedTuple

from jinja2 import nodes


class TemplateFeatures(NamedTuple):
    names: frozenset[str]  # its variables, attributes and quoted texts, so every key and role that it knows
    takes_parts: bool  # whether it loops over a message's content, which must then be a list


def features_of(template: nodes.Template) -> TemplateFeatures:
    names = {node.name for node in template.find_all(nodes.Name)}
    names |= {node.attr for node in template.find_all(nodes.Getattr)}
    names |= {node.value for node in template.find_all(nodes.Const) if isinstance(node.value, str)}
    return TemplateFeatures(frozenset(names), _loops_over_content(template))


def _loops_over_content(template: nodes.Template) -> bool:
    """Finds the loops that vLLM finds, so that both give a template the same form."""
    loops, chats = [*template.find_all(nodes.For)], _names_of_the_chat(template)
    messages = {_name(loop.target) for loop in loops if _name(_whole(loop.iter)) in chats} - {None}

    def is_content(node: nodes.Node) -> bool:
        match _whole(node):
            case (
                nodes.Getattr(node=owner, attr="content")
                | nodes.Getitem(node=owner, arg=nodes.Const(value="content"))
            ):
                return _name(owner) in messages
        return False

    # By loop, the variables that hold a message's content there. In a macro, its callers decide that.
    holders = {id(loop): {"content"} for loop in loops}
    for macro in template.find_all(nodes.Macro):
        parameters, given = [argument.name for argument in macro.args], set()
        for call in template.find_all(nodes.Call):
            if _name(call.node) == macro.name:
                arguments = [
                    *zip(parameters, call.args, strict=False),
                    *((x.key, x.value) for x in call.kwargs),
                ]
                given |= {name for name, value in arguments if is_content(value)}
        holders |= {id(loop): given for loop in macro.find_all(nodes.For)}
    return any(is_content(loop.iter) or _name(loop.iter) in holders[id(loop)] for loop in loops)


def _names_of_the_chat(template: nodes.Template) -> set[str | None]:
    """Returns "messages", and each variable that is set to some of them."""
    settings = [(_name(x.target), _name(_whole(x.node))) for x in template.find_all(nodes.Assign)]
    names: set[str | None] = {"messages"}
    while more := {target for target, source in settings if target and source in names} - names:
        names |= more
    return names


def _whole(node: nodes.Node) -> nodes.Node:
    """Returns what a chain of filters, tests and slices starts from."""
    match node:
        case nodes.Filter(node=inner) | nodes.Test(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _whole(inner) if inner else node
    return node


def _name(node: nodes.Node) -> str | None:
    return node.name if isinstance(node, nodes.Name) else None
