"""The one kernel of our own. It makes a table of strided copies in one launch, where each would cost a driver call.

A row of the table is six words: target, its pitch, source, its pitch, width and rows. A block's x picks the row, and
the blocks along y share its bytes. The driver compiles this PTX, so no toolkit is needed.
"""

from typing import NamedTuple

NAME = b"headrace_copy"
THREADS = 256
"""Of a block, as in device/_batch.c."""

_LOOP = """
    div.u64 %width, %width, {size};
    mul.lo.u64 %count, %width, %rows;
{name}:
    setp.ge.u64 %p, %i, %count;
    @%p ret;
    div.u64 %row, %i, %width;
    mul.lo.u64 %at, %row, %width;
    sub.u64 %at, %i, %at;
    mul.lo.u64 %at, %at, {size};
    mad.lo.u64 %from, %row, %source_pitch, %source;
    add.u64 %from, %from, %at;
    mad.lo.u64 %to, %row, %target_pitch, %target;
    add.u64 %to, %to, %at;
    ld.global.{kind} {value}, [%from];
    st.global.{kind} [%to], {value};
    add.u64 %i, %i, %step;
    bra {name};
"""
PTX = f"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry {NAME.decode()}(.param .u64 table)
{{
    .reg .pred %p;
    .reg .u32 %a, %b, %c, %d;
    .reg .u64 %entry, %target, %target_pitch, %source, %source_pitch, %width, %rows;
    .reg .u64 %i, %step, %count, %row, %at, %from, %to;
    .shared .align 8 .u64 words[6];

    // The table is in pinned memory, so six threads fetch the row across the bus once, for the whole block.
    mov.u32 %a, %tid.x;
    setp.ge.u32 %p, %a, 6;
    @%p bra FETCHED;
    ld.param.u64 %entry, [table];
    mov.u32 %b, %ctaid.x;
    mad.lo.u32 %b, %b, 6, %a;
    mad.wide.u32 %entry, %b, 8, %entry;
    ld.volatile.global.u64 %at, [%entry];
    mov.u32 %c, words;
    mad.lo.u32 %c, %a, 8, %c;
    st.shared.u64 [%c], %at;
FETCHED:
    bar.sync 0;
    ld.shared.u64 %target, [words];
    ld.shared.u64 %target_pitch, [words+8];
    ld.shared.u64 %source, [words+16];
    ld.shared.u64 %source_pitch, [words+24];
    ld.shared.u64 %width, [words+32];
    ld.shared.u64 %rows, [words+40];
    mov.u32 %b, %ctaid.y;
    mad.lo.u32 %b, %b, {THREADS}, %a;
    cvt.u64.u32 %i, %b;
    mov.u32 %b, %nctaid.y;
    mul.wide.u32 %step, %b, {THREADS};

    // Sixteen bytes at a time if everything is aligned for that, and otherwise one.
    or.b64 %at, %target, %source;
    or.b64 %at, %at, %target_pitch;
    or.b64 %at, %at, %source_pitch;
    or.b64 %at, %at, %width;
    and.b64 %at, %at, 15;
    setp.ne.u64 %p, %at, 0;
    @%p bra UNALIGNED;
{_LOOP.format(name="VECTORS", size=16, kind="v4.u32", value="{%a, %b, %c, %d}")}
UNALIGNED:
{_LOOP.format(name="BYTES", size=1, kind="u8", value="%a")}
}}
""".encode()


class CopyKernel(NamedTuple):
    """The addresses that native code launches it by."""

    launch: int
    function: int
