"""A Numba compiler for users' functions, which raises an error wherever Python would.

Numba's `boundscheck` option does not cover `array.flat[index]`, so a wrong index would overwrite
other memory. Its NumPy error model, which lets a float division give infinity, also makes an
integer division by zero give 0. This compiler checks both.
"""

import operator
from typing import Any

from numba import types
from numba.core import cgutils, ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import register_pass
from numba.core.imputils import force_error_model
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering
from numba.cpython.slicing import fix_index

_INTEGER_DIVISIONS = (
    operator.floordiv,
    operator.ifloordiv,
    operator.mod,
    operator.imod,
    operator.pow,  # A negative power of 0 is a division by zero.
    operator.ipow,
    divmod,
)


class _CheckedLower(Lower):
    """Emits LLVM IR with checks on flat indices and on integer divisors."""

    def lower_expr(self, resty: Any, expr: ir.Expr) -> Any:
        """Lower an expression, under Python's error model if it divides integers."""
        if not self._is_integer_division(expr):
            return super().lower_expr(resty, expr)
        with force_error_model(self.context, "python"):
            return super().lower_expr(resty, expr)

    def lower_getitem(
        self, resty: Any, expr: ir.Expr, value: ir.Var, index: ir.Var, signature: Any
    ) -> Any:
        """Lower `value[index]`."""
        if not isinstance(self.typeof(value.name), types.NumpyFlatType):
            return super().lower_getitem(resty, expr, value, index, signature)
        item = self._emit_flat_access(operator.getitem, signature, value, index)
        return self.context.cast(self.builder, item, signature.return_type, resty)

    def lower_setitem(
        self, target_var: ir.Var, index_var: ir.Var, value_var: ir.Var, signature: Any
    ) -> Any:
        """Lower `target_var[index_var] = value_var`."""
        if not isinstance(self.typeof(target_var.name), types.NumpyFlatType):
            return super().lower_setitem(target_var, index_var, value_var, signature)
        value = self._cast_var(value_var, signature.args[2])
        return self._emit_flat_access(operator.setitem, signature, target_var, index_var, value)

    def _is_integer_division(self, expr: ir.Expr) -> bool:
        if expr.op in ("binop", "inplace_binop"):
            function = expr.fn
        elif expr.op == "call":
            function = getattr(self.typeof(expr.func.name), "typing_key", None)
        else:
            return False
        if function not in _INTEGER_DIVISIONS:
            return False
        argument_types = self.fndesc.calltypes[expr].args
        return all(isinstance(argument_type, types.Integer) for argument_type in argument_types)

    def _emit_flat_access(
        self, operation: Any, signature: Any, iterator_var: ir.Var, index_var: ir.Var, *value: Any
    ) -> Any:
        """Emit `operation` on a flat iterator, after wrapping and checking the index."""
        context = self.context
        iterator_type = self.typeof(iterator_var.name)
        iterator = self.loadvar(iterator_var.name)
        size = context.get_function(len, types.intp(iterator_type))(self.builder, [iterator])
        index = fix_index(self.builder, self._cast_var(index_var, types.intp), size)
        cgutils.do_boundscheck(context, self.builder, index, size)
        intp_signature = signature.replace(args=(iterator_type, types.intp, *signature.args[2:]))
        implementation = context.get_function(operation, intp_signature)
        return implementation(self.builder, [iterator, index, *value])


@register_pass(mutates_CFG=True, analysis_only=False)
class _CheckedLowering(NativeLowering):
    """Numba's lowering pass, with `_CheckedLower`."""

    _name = "hybrid_search_checked_lowering"

    @property
    def lowering_class(self) -> type[Lower]:
        """The class that emits the IR."""
        return _CheckedLower


class CheckedCompiler(CompilerBase):
    """Numba's nopython pipeline, with checks on flat indices and on integer divisors."""

    def define_pipelines(self) -> list[Any]:
        """Return the default pipeline with its lowering pass replaced."""
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            (_CheckedLowering if compiler_pass is NativeLowering else compiler_pass, description)
            for compiler_pass, description in pipeline.passes
        ]
        pipeline.finalize()
        return [pipeline]
