"""Every speed figure for a CPU, as Markdown tables. Name some parts to run only those."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

# Every library as on a processor without AVX-512. common.py sees to OpenBLAS.
SIMD_EXTENSIONS = np.show_config("dicts")["SIMD Extensions"].get("found", [])
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "NPY_DISABLE_CPU_FEATURES": " ".join(
        item for item in SIMD_EXTENSIONS if "512" in item or "V4" in item
    ),
    "FAISS_OPT_LEVEL": "avx2",
}
PARTS = {
    "whole_job": (["whole_job.py"], {}),
    "stages": (["stages.py"], {}),
    "avx2": (["stages.py", "sift", "fisher", "svm", "ica", "--quick"], AVX2),
    "backbone": (["backbone.py"], {}),
    "backbone_avx2": (["backbone.py"], AVX2),
    "interfaces": (["interfaces.py"], {}),
    "scaling": (["scaling.py"], {}),
}

if unknown_parts := set(sys.argv[1:]) - set(PARTS):
    raise SystemExit(f"No such part: {', '.join(unknown_parts)}. Choose from {', '.join(PARTS)}.")
for name in sys.argv[1:] or PARTS:
    (script, *arguments), limits = PARTS[name]
    print(f"\n{name}\n", flush=True)
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    subprocess.run(command, env={**os.environ, **limits}, check=True)
