from typing import get_args

import streamlit as st

from attntune.analysis import labels
from attntune.analysis.coverage import SIZES, open_table, typed_problem
from attntune.analysis.views import dispatch
from attntune.analysis.views.blocks import Heading
from attntune.errors import InputError
from attntune.problem import Dtype, Problem
from parts import controls
from parts.draw import draw
from parts.page import page, table_file

# Llama 3.1 8B. A blank size follows another.
FIRST_SHAPE = {"batch": "1", "seqlen": "2048", "heads": "32", "kv_heads": "8", "head_dim": "128"}


def ask_for_problem() -> Problem:
    *size_columns, dtype_column, mask_column = st.columns(len(SIZES) + 2)
    sizes = {}
    for column, (name, label) in zip(size_columns, SIZES.items(), strict=True):
        with column:
            blank = "same" if name.startswith("kv_") else None
            sizes[name] = controls.text(label, name, FIRST_SHAPE.get(name, ""), blank)
    with dtype_column:
        dtype = controls.name_of("Dtype", "dtype", sorted(get_args(Dtype)))
    with mask_column:
        causal = controls.one_of("Mask", "mask", {"causal": True, "full": False})
    return typed_problem(sizes, dtype, causal)


with page("dispatch", "what will production run?") as catalog:
    opened = open_table(catalog, table_file())
    draw([dispatch.table_note(opened)])
    with st.sidebar:
        kinds = {f"{item.gpu.name}, {item.gpu.sm_count} SMs": item.gpu for item in opened.listings}
        gpu = controls.one_of("GPU", "gpu", kinds, shown=labels.gpu)
        name = "dispatch.json"
        st.download_button(
            f"Download {name}", opened.contents, name, "application/json", on_click="ignore"
        )
    draw([Heading("Look up a shape")])
    try:
        draw(dispatch.lookup(opened, gpu, ask_for_problem()))
    except InputError as error:
        st.warning("This shape cannot be looked up.")
        st.text(str(error))
    draw(dispatch.entries(opened.on(gpu)))
