"""A weight format that the package has never heard of. This declaration is all that it gets."""

from fusemm.formats.dtypes import E5M2, F16
from fusemm.formats.format import Format, Scale, declare

MADE_UP = declare(Format("e5m2_16x64", E5M2, Scale(F16, (16, 64))))
