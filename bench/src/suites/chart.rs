//! A report's tables as one SVG: a panel for each table, a row for each line, and a dot for each engine.
//!
//! The axis is logarithmic, so a ratio is the same distance on every row.

use std::collections::HashMap;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::report::Table;

const WIDTH: u32 = 960;
const HEADING_HEIGHT: u32 = 40;
const LEGEND_HEIGHT: u32 = 24;
/// A panel's title, legend, axis and margins.
const FRAME_HEIGHT: u32 = 116;
const ROW_HEIGHT: u32 = 18;
/// Room for a character of a label.
const CHARACTER_WIDTH: usize = 7;
const FONT: &str = "sans-serif";
/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
];

pub fn draw(heading: &str, tables: &[Table]) -> Result<String> {
    let height = |table: &Table| FRAME_HEIGHT + ROW_HEIGHT * table.lines.len() as u32;
    let size = (WIDTH, HEADING_HEIGHT + tables.iter().map(height).sum::<u32>());
    let mut engines: Vec<&str> = Vec::new();
    for engine in tables.iter().flat_map(|table| &table.engines) {
        if !engines.contains(engine) {
            engines.push(engine);
        }
    }
    let colours = engines.into_iter().zip(COLOURS.into_iter().cycle()).collect();
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        page.draw(&Text::new(heading, (10, 12), (FONT, 20)))?;
        let mut rest = page.split_vertically(HEADING_HEIGHT).1;
        for table in tables {
            let (area, below) = rest.split_vertically(height(table));
            panel(&area, table, &colours)?;
            rest = below;
        }
        page.present()?;
    }
    Ok(svg)
}

fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    table: &Table,
    colours: &HashMap<&str, RGBColor>,
) -> Result<()> {
    let values =
        table.lines.iter().flat_map(|line| &line.values).flatten().copied().filter(|&value| value > 0.0);
    let (Some(least), Some(most)) = (values.clone().reduce(f64::min), values.reduce(f64::max)) else {
        return Ok(());
    };
    let (legend, area) = area.titled(&table.title, (FONT, 17))?.split_vertically(LEGEND_HEIGHT);
    let longest_name = table.lines.iter().map(|line| line.name.len()).max().unwrap_or(0);
    let (mut left, rows) = (20 + (longest_name * CHARACTER_WIDTH) as i32, table.lines.len() as i32);
    let mut chart = ChartBuilder::on(&area)
        .margin(10)
        .margin_right(40)
        .x_label_area_size(40)
        .y_label_area_size(left)
        .build_cartesian_2d((10f64.powf((least / 1.1).log10().floor())..most * 1.2).log_scale(), -1..rows)?;
    // The first line is at the top.
    let name = |&y: &i32| {
        table.lines.get((rows - 1 - y) as usize).map_or_else(String::new, |line| line.name.clone())
    };
    chart
        .configure_mesh()
        .label_style((FONT, 14))
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .x_desc(table.unit.name())
        .x_labels(20)
        .x_label_formatter(&|&value| (value as f32).to_string())
        .y_labels(table.lines.len() + 2)
        .y_label_formatter(&name)
        .draw()?;
    for (index, engine) in table.engines.iter().enumerate() {
        let colour = colours[engine];
        let style = if index == 0 { colour.filled() } else { colour.stroke_width(2) };
        let points = (0..rows).rev().zip(&table.lines).filter_map(|(y, line)| Some((line.values[index]?, y)));
        chart.draw_series(
            points.filter(|&(value, _)| value > 0.0).map(|point| Circle::new(point, 4, style)),
        )?;
        legend.draw(
            &(EmptyElement::at((left + 14, 16))
                + Circle::new((0, 0), 4, style)
                + Text::new(*engine, (10, -5), (FONT, 14))),
        )?;
        left += 30 + (engine.len() * CHARACTER_WIDTH) as i32;
    }
    Ok(())
}
