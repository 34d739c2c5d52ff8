import io
import re

import numpy as np
from PIL import Image

from cdssl_plugin.loss.presets import WEIGHTED_TERM_COLUMNS
from cdssl_plugin.report.image_grids import render_image_grid
from cdssl_plugin.report.page import render_report
from tests.report.helpers import SPECIAL_NAME, create_results


def get_table_rows(page):
    rows = re.findall(r"<tr[^>]*>(.*?)</tr>", page, re.DOTALL)
    return [re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row, re.DOTALL) for row in rows]


def test_report_shows_the_baselines_the_lead_and_each_rows_loss():
    page = render_report(create_results(), {})
    rows = get_table_rows(page)
    assert rows[0] == ["method", "linear top-1", "linear balanced", "kNN", "RankMe"]
    assert rows[-1] == ["majority", "80.00", "50.00", "80.00", "-"]
    assert '<td class="best">95.25 ± 0.35</td>' in page
    assert "<b>cdssl</b>: CDSSL, Table 6; head=true" in page
    assert "(diverged)" in page


def test_report_shows_the_papers_value_for_its_datasets():
    assert 'class="paper"' not in render_report(create_results(), {})
    page = render_report({**create_results(), "dataset": "mnist"}, {})
    assert '<td class="paper">93.5</td>' in page


def test_report_embeds_every_figure_and_escapes_names():
    terms = dict.fromkeys(WEIGHTED_TERM_COLUMNS.values(), 1.0)
    history = [{"epoch": epoch, "seconds": epoch / 2, "rankme": 9, **terms} for epoch in (1, 2, 3)]
    results = {**create_results(), "curves": {SPECIAL_NAME: [history, history[:2]], "cdssl": []}}
    grid = render_image_grid([[np.zeros((4, 4, 3))]])
    points = {SPECIAL_NAME: [[0, 1, 0], [1, 0, 1]], "cdssl": []}
    page = render_report(results, points, views=grid, neighbors=grid)
    assert page.count('src="data:image/png;base64,') == 5
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert "<b>a_b" not in page
    assert "&lt;b&gt;a_b" in page


def test_image_grid_shows_rgb_as_it_is_and_other_channels_as_their_mean():
    rgb = np.full((4, 4, 3), [255, 0, 9])
    multispectral = np.full((4, 4, 4), [0, 40, 80, 120])
    grid = Image.open(io.BytesIO(render_image_grid([[rgb, multispectral]])))
    assert grid.getpixel((50, 50)) == (255, 0, 9)
    assert grid.getpixel((160, 50)) == (60, 60, 60)
