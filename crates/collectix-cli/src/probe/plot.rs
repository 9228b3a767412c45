//! Draws a survey as two heat maps, of bandwidth and of latency, with the hosts sorted by rack. Red is slow.

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::meter::Flow;
use super::survey::Survey;
use super::{table, units};
use crate::Outcome;

const MARGIN: i32 = 16;
const LINE: i32 = 20;
/// About how wide a character is.
const CHARACTER: i32 = 7;
/// A cell that has room for its figure. Beyond `MOST_LABELLED` hosts, cells are squares of one line's height.
const CELL: (i32, i32) = (78, 26);
const MOST_LABELLED: usize = 16;
const FAST: RGBColor = RGBColor(222, 235, 247);
const SLOWEST: RGBColor = RGBColor(239, 101, 72);

type Page<'a> = DrawingArea<SVGBackend<'a>, Shift>;

struct HeatMap<'a> {
    survey: &'a Survey,
    hosts: Vec<usize>,
    labels: Vec<String>,
    /// Where the cells begin.
    left: i32,
    cell: (i32, i32),
}

pub fn svg(survey: &Survey) -> Outcome<String> {
    let hosts = survey.by_rack();
    let labels = Vec::from_iter(hosts.iter().map(|&host| format!("{host}: {}", survey.label(host))));
    let cell = if hosts.len() <= MOST_LABELLED { CELL } else { (LINE, LINE) };
    let map = HeatMap { survey, left: 2 * MARGIN + width_of(&labels), hosts, labels, cell };
    let usual = survey.usual();
    let notes = if usual.is_some() {
        table::findings(survey)
    } else {
        table::text(survey).lines().map(Into::into).collect()
    };
    let notes_top = MARGIN + if usual.is_some() { 2 * map.height() } else { 0 };
    let width = (map.left + cell.0 * map.hosts.len() as i32).max(MARGIN + width_of(&notes)).max(440) + MARGIN;
    let height = notes_top + LINE * notes.len() as i32 + MARGIN;

    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (width as u32, height as u32)).into_drawing_area();
        page.fill(&WHITE)?;
        if let Some(usual) = usual {
            let rate = |flow| (units::rate(survey.rates[flow]), usual.link.rate / survey.rates[flow]);
            // Latencies vary more by chance, so they redden later.
            let longest_usual = usual.link.longest_usual_latency();
            let latency =
                |flow| (units::time(survey.latencies[flow]), survey.latencies[flow] / longest_usual);
            map.draw(&page, MARGIN, "Bandwidth, from row to column; red is slow", rate)?;
            map.draw(&page, MARGIN + map.height(), "Latency", latency)?;
        }
        for (note, line) in notes.iter().zip(0..) {
            page.draw_text(note, &style(HPos::Left), (MARGIN, notes_top + LINE * line + LINE / 2))?;
        }
        page.present()?;
    }
    Ok(svg)
}

impl HeatMap<'_> {
    fn height(&self) -> i32 {
        3 * LINE + self.cell.1 * self.hosts.len() as i32
    }

    /// `figure` gives a flow's text, and how many times slower than usual it is.
    fn draw(&self, page: &Page, top: i32, title: &str, figure: impl Fn(Flow) -> (String, f64)) -> Outcome {
        let (width, height) = self.cell;
        let corner = |row: usize, column: usize| {
            (self.left + width * column as i32, top + 2 * LINE + height * row as i32)
        };
        let centre = |(x, y)| (x + width / 2, y + height / 2);
        page.draw_text(title, &TextStyle::from(("sans-serif", 20)), (MARGIN, top))?;
        for (row, &from) in self.hosts.iter().enumerate() {
            page.draw_text(&self.labels[row], &style(HPos::Left), (MARGIN, centre(corner(row, 0)).1))?;
            page.draw_text(
                &from.to_string(),
                &style(HPos::Center),
                (centre(corner(0, row)).0, top + 3 * LINE / 2),
            )?;
            for (column, &to) in self.hosts.iter().enumerate().filter(|&(_, &to)| to != from) {
                let (text, slowdown) = figure((from, to));
                let (from, to) = (corner(row, column), corner(row + 1, column + 1));
                page.draw(&Rectangle::new([from, (to.0 - 1, to.1 - 1)], colour(slowdown).filled()))?;
                if self.cell == CELL {
                    page.draw_text(&text, &style(HPos::Center), centre(from))?;
                }
            }
        }
        let mut first = 0;
        for rack in self.hosts.chunk_by(|&one, &other| self.survey.racks[one] == self.survey.racks[other]) {
            let end = first + rack.len();
            page.draw(&Rectangle::new([corner(first, first), corner(end, end)], BLACK))?;
            first = end;
        }
        Ok(())
    }
}

fn colour(slowdown: f64) -> RGBColor {
    let share = (1.0 - 1.0 / slowdown).clamp(0.0, 1.0);
    let mix = |fast: u8, slow: u8| (f64::from(fast) + share * (f64::from(slow) - f64::from(fast))) as u8;
    RGBColor(mix(FAST.0, SLOWEST.0), mix(FAST.1, SLOWEST.1), mix(FAST.2, SLOWEST.2))
}

fn style(anchor: HPos) -> TextStyle<'static> {
    TextStyle::from(("sans-serif", 15)).pos(Pos::new(anchor, VPos::Center))
}

fn width_of(lines: &[String]) -> i32 {
    CHARACTER * lines.iter().map(|line| line.chars().count()).max().unwrap_or(0) as i32
}
