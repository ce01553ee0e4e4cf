"""How the catalogue reads the small inputs of a formula: factors by row and by expert, and the bias."""

from typing import Any

from ..formats.dtypes import WIDE
from ..formula.values import Value
from ..program.call import GROUPS
from ..program.epilogue import Epilogue
from .spellings import bias_is_natural, groups_first


class CatalogueEpilogue(Epilogue):
    """Its factors may have 16 bits, as callers pass them in their model's dtype. They are widened as they load."""

    def per_row(self, name: str, default: float | None = None) -> Any:
        """One number per row."""
        if self._is_defaulted(name, default):
            return default
        return self.load(self.row_view(name, WIDE))

    def per_group(self, name: str, default: float | None = None) -> Any:
        """One number per expert or batch."""
        if self._is_defaulted(name, default):
            return default
        return self.load(self.call.vector(name, WIDE, (GROUPS, self.problem.groups)))

    def single(self, name: str) -> Value:
        """One number on the device."""
        return self.load(self.call.vector(name, WIDE))

    def per_column(self, name: str, default: float | None = None) -> Any:
        """One number per column of the product and expert, with its axes in either order."""
        if self._is_defaulted(name, default):
            return default
        _, columns, _ = self.shape(self._wide_product)
        with groups_first(self.call, bias_is_natural(self.call, name, columns, self.problem.groups)):
            return super().per_column(name)
