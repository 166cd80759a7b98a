"""The submodules of `jax.experimental.sparse`, each with the public names that it held."""

import sys
import types

_NAMES = {
    "ad": "grad jacfwd jacobian jacrev value_and_grad",
    "api": "empty eye todense",
    "bcoo": "BCOO JAXSparse",
    "bcsr": "BCSR JAXSparse",
    "coo": "COO JAXSparse",
    "csr": "CSC CSR JAXSparse",
    "random": "random_bcoo",
    "transform": "sparsify",
    "util": "CuSparseEfficiencyWarning SparseEfficiencyError SparseEfficiencyWarning",
}


def install(package: types.ModuleType) -> None:
    for name, listed in _NAMES.items():
        names = [*listed.split(), *(x for x in package.__all__ if x.startswith(f"{name}_"))]
        members = {x: getattr(package, x) for x in names}
        module = sys.modules[f"ndsparse.{name}"] = types.ModuleType(f"ndsparse.{name}")
        vars(module).update(members)
        # `ndsparse.random` is a function, so it carries the module's one name itself.
        vars(vars(package).setdefault(name, module)).update(members)
