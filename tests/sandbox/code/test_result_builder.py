import base64
import io
import random
import tracemalloc
from types import SimpleNamespace

import PIL.Image

from sandbox.in_box import wire
from sandbox.server.backends.resources.code_executor.result_builder import MAX_IMAGES, ResultBuilder

FRAME = 1024 * 1024


async def test_a_cell_that_shows_many_large_figures_holds_only_a_few_frames_of_them():
    file = io.BytesIO()
    PIL.Image.frombytes("RGB", (490, 490), random.Random(0).randbytes(490 * 490 * 3)).save(
        file, "PNG"
    )
    note = b"@image\n" + base64.encodebytes(file.getvalue()) + b".\n"
    builder = ResultBuilder(
        SimpleNamespace(max_frame=FRAME, for_model=False), stream=False, result_chars=100
    )
    held = []
    tracemalloc.start()
    try:
        for _ in range(MAX_IMAGES):  # 14 frames in all
            await builder.take(wire.MESSAGE, note)
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert max(held) < 5 * FRAME
    result = await builder.result(timed_out=False, restarted=False, limit=None, network_errors=[])
    assert (len(result.images), result.truncated) == (MAX_IMAGES, False)
