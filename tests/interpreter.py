"""Makes Triton's interpreter, which stands in for a GPU, about three times as fast."""

import dataclasses

from triton.runtime.interpreter import InterpretedFunction, interpreter_builder


def skip_idle_work():
    call, seen = InterpretedFunction.__call__, set()

    # It patches the whole language for each call of a helper, although the launch just has.
    def call_helper(helper, *args, **kwargs):
        if helper in seen:
            return helper.rewrite()(*args, **kwargs)
        seen.add(helper)
        return call(helper, *args, **kwargs)

    InterpretedFunction.__call__ = call_helper
    # It works out whether each integer operation overflows, but asserts that only in debug mode.
    options = interpreter_builder.options
    interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=options.debug)
