import numpy
from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "headrace.device._staging",
            ["src/headrace/device/_staging.c", "src/headrace/device/_copying.c", "src/headrace/device/_batch.c"],
            depends=["src/headrace/device/_staging.h"],
            include_dirs=[numpy.get_include()],
            optional=True,  # without a compiler, NumPy does the staging
        )
    ]
)
