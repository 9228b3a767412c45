//! Draws a call as an SVG: a row for each stage, and a bar for each tile.

use std::fmt::Write;
use std::time::Instant;

use crate::Outcome;
use crate::recorder::Row;
use crate::rig::BYTES;

const WIDTH: f64 = 960.0;
const MARGIN: f64 = 20.0;
/// The corner of the plot.
const LEFT: f64 = 180.0;
const TOP: f64 = 76.0;
const ROW: f64 = 42.0;
const BAR: f64 = 30.0;
/// Tiles take these in turn, so that the eye can follow one from row to row.
const COLOURS: [&str; 4] = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"];

/// `sequence` is the milliseconds that the stages take with no overlap.
pub fn draw(rows: &[Row], sequence: f64) -> Outcome<String> {
    let tiles = rows[0].bars.len();
    let bars = || rows.iter().flat_map(|row| &row.bars);
    let whole = bars().map(|bar| bar.start).min().zip(bars().map(|bar| bar.end).max());
    let (start, end) = whole
        .filter(|_| rows.iter().all(|row| row.bars.len() == tiles))
        .ok_or("the trace does not show every tile in every stage")?;
    let milliseconds = |time: Instant| (time - start).as_secs_f64() * 1e3;
    let total = milliseconds(end);
    let x = |milliseconds: f64| LEFT + milliseconds / total * (WIDTH - 2.0 * MARGIN - LEFT);
    let bottom = TOP + ROW * rows.len() as f64;
    let height = bottom + 36.0;

    let title = format!("All-reduce of {} MiB in GPU memory on 2 ranks (emulated GPU)", BYTES >> 20);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="DejaVu Sans, Verdana, sans-serif" font-size="13">
<title>{title}</title>
<rect width="{WIDTH}" height="{height}" fill="#fff"/>
<text x="{MARGIN}" y="30" font-size="17" font-weight="bold">{title}</text>
<text x="{MARGIN}" y="54" fill="#555">Rank 0's trace of one call: {tiles} tiles in {total:.0} ms. The same stages in sequence take {sequence:.0} ms. A tile keeps its colour.</text>
"##
    );
    for tick in ticks(total) {
        let (x, y) = (x(tick), bottom + 18.0);
        writeln!(svg, r##"<path d="M{x:.1} {TOP}V{bottom}" stroke="#ccc"/>"##)?;
        writeln!(svg, r##"<text x="{x:.1}" y="{y}" text-anchor="middle" fill="#555">{tick} ms</text>"##)?;
    }
    for (index, row) in rows.iter().enumerate() {
        let middle = TOP + ROW * (index as f64 + 0.5);
        writeln!(svg, r#"<text x="{MARGIN}" y="{}">{}</text>"#, middle + 4.0, row.stage.name())?;
        for (bar, colour) in row.bars.iter().zip(COLOURS.iter().cycle()) {
            let (left, y) = (x(milliseconds(bar.start)), middle - BAR / 2.0);
            let width = x(milliseconds(bar.end)) - left;
            writeln!(
                svg,
                r#"<rect x="{left:.1}" y="{y}" width="{width:.1}" height="{BAR}" fill="{colour}"/>"#
            )?;
        }
    }
    Ok(svg + "</svg>\n")
}

/// At most ten round numbers from 0 to `end`.
fn ticks(end: f64) -> impl Iterator<Item = f64> {
    let power = 10_f64.powf((end / 10.0).log10().floor());
    let step = [2.0, 5.0].into_iter().find(|step| step * power * 10.0 > end).unwrap_or(10.0) * power;
    (0..).map(move |tick| f64::from(tick) * step).take_while(move |&tick| tick <= end)
}
