//! Functions of strings. They count characters in text, and bytes in a binary string.

use arrow::compute::cast;
use arrow::compute::kernels::length::length;
use arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;
use memchr::memmem;

use super::{Call, Entry, MANY, case};
use crate::mysql::compare::compare;
use crate::mysql::convert::{self, to_bytes, to_int, to_text, to_text_as};
use crate::mysql::decimal::{self, Digits, Rounding};
use crate::mysql::kernel::{Kernel, Out, Row};
use crate::mysql::text::{self, Charset, Text};
use crate::mysql::{Result, Type, Typed, arithmetic, refuse};
use crate::{Error, ErrorKind};

/// The most bytes in a string that a function makes longer.
const MAX_BYTES: usize = 16 << 20;

pub(super) const FUNCTIONS: &[Entry] = &[
    ("concat", 1..=MANY, |call| {
        Ok(shaped(call, "s")?
            .0
            .strict(|row| Ok(Vec::from_iter((0..row.len()).map(|at| row.bytes(at))).concat().into())))
    }),
    ("concat_ws", 2..=MANY, |call| {
        Ok(shaped(call, "s")?.0.lenient(|row| {
            let parts: Vec<_> =
                (1..row.len()).filter(|at| !row.is_null(*at)).map(|at| row.bytes(at)).collect();
            Ok((!row.is_null(0)).then(|| parts.join(row.bytes(0))).into())
        }))
    }),
    ("length octet_length", 1..=1, |call| {
        let kernel = Kernel::new(call.name, call.rest(0, to_bytes)?, Type::INT);
        Ok(kernel.batch(|arrays, _| Ok(cast(&length(&arrays[0])?, &DataType::Int64)?)))
    }),
    ("bit_length", 1..=1, |call| of_bytes(call, Type::BIGINT, |bytes| (8 * bytes.len()).into())),
    ("ascii", 1..=1, |call| {
        of_bytes(call, Type::INT, |bytes| bytes.first().map_or(0, |byte| u32::from(*byte)).into())
    }),
    ("crc32", 1..=1, |call| {
        of_bytes(call, Type::Int { unsigned: true, digits: 10 }, |bytes| crc32fast::hash(bytes).into())
    }),
    ("md5", 1..=1, |call| {
        of_bytes(call, Type::Text(Text::LITERAL), |bytes| {
            hex::encode(<md5::Md5 as md5::Digest>::digest(bytes)).into()
        })
    }),
    ("hex", 1..=1, |call| match call.args[0].ty.is_number() {
        true => Ok(Kernel::new(call.name, call.rest(0, arithmetic::to_bits)?, Type::Text(Text::LITERAL))
            .strict(|row| Ok(format!("{:X}", row.int(0)).into()))),
        false => of_bytes(call, Type::Text(Text::LITERAL), |bytes| hex::encode_upper(bytes).into()),
    }),
    ("unhex", 1..=1, |call| {
        of_bytes(call, Type::Text(Text::LITERAL.binary()), |bytes| {
            hex::decode([&b"0"[..bytes.len() % 2], bytes].concat()).ok().into()
        })
    }),
    ("char_length character_length", 1..=1, |call| {
        let units = Units(!Text::common(&call.args)?.is_binary());
        Ok(Kernel::new(call.name, call.rest(0, to_text)?, Type::INT)
            .strict(move |row| Ok(units.count(row.bytes(0)).into())))
    }),
    ("lower lcase", 1..=1, |call| recase(call, |letter| letter.to_lowercase().next().unwrap_or(letter))),
    ("upper ucase", 1..=1, |call| recase(call, upper)),
    ("left", 2..=2, |call| {
        edit(call, "si", |units, row| Ok(units.slice(row.bytes(0), 0, row.int(1)).into()))
    }),
    ("right", 2..=2, |call| {
        edit(call, "si", |units, row| {
            Ok(units.slice(row.bytes(0), (units.count(row.bytes(0)) - row.int(1)).max(0), row.int(1)).into())
        })
    }),
    ("substring substr mid", 2..=3, |call| edit(call, "si", substring)),
    ("substring_index", 3..=3, |call| {
        edit(call, "sti", |_, row| Ok(substring_index(row.bytes(0), row.bytes(1), row.int(2)).into()))
    }),
    ("ltrim", 1..=2, |call| edit(call, "st", |_, row| Ok(trim(row, true, false).into()))),
    ("rtrim", 1..=2, |call| edit(call, "st", |_, row| Ok(trim(row, false, true).into()))),
    ("trim", 1..=2, |call| edit(call, "st", |_, row| Ok(trim(row, true, true).into()))),
    ("replace", 3..=3, |call| edit(call, "s", replace)),
    ("reverse", 1..=1, |call| {
        edit(call, "s", |units, row| {
            Ok(if units.0 {
                String::from_iter(row.text(0).chars().rev()).into()
            } else {
                Vec::from_iter(row.bytes(0).iter().rev().copied()).into()
            })
        })
    }),
    ("repeat", 2..=2, |call| edit(call, "si", |_, row| Ok(repeat(row.bytes(0), row.int(1))?.into()))),
    ("space", 1..=1, |call| edit(call, "i", |_, row| Ok(repeat(b" ", row.int(0))?.into()))),
    ("lpad", 3..=3, |call| edit(call, "sis", |units, row| pad(units, row, true))),
    ("rpad", 3..=3, |call| edit(call, "sis", |units, row| pad(units, row, false))),
    ("insert", 4..=4, |call| edit(call, "siis", insert)),
    ("locate", 2..=3, |call| locate(call, 0, 1)),
    ("instr", 2..=2, |call| locate(call, 1, 0)),
    ("strcmp", 2..=2, |call| {
        let text = Text::common(&call.args)?;
        let kernel = Kernel::new(call.name, call.rest(0, |arg| text::sort_key(arg, &text))?, Type::INT);
        Ok(kernel.strict(|row| Ok((row.bytes(0).cmp(row.bytes(1)) as i32).into())))
    }),
    ("find_in_set", 2..=2, find_in_set),
    ("field", 2..=MANY, field),
    ("elt", 2..=MANY, |call| {
        Ok(shaped(call, "is")?.0.lenient(|row| {
            let at =
                usize::try_from(row.int(0)).ok().filter(|at| !row.is_null(0) && (1..row.len()).contains(at));
            Ok(at.filter(|at| !row.is_null(*at)).map(|at| row.bytes(at)).into())
        }))
    }),
    ("format", 2..=2, format),
    ("regexp_like", 2..=2, matches),
];

/// Whether a string is counted in characters.
#[derive(Clone, Copy)]
struct Units(bool);

impl Units {
    fn starts(self, bytes: &[u8]) -> impl Iterator<Item = usize> {
        (0..bytes.len()).filter(move |at| !self.0 || bytes[*at] & 0xc0 != 0x80)
    }

    fn count(self, bytes: &[u8]) -> i128 {
        self.starts(bytes).count() as i128
    }

    /// Up to `count` units, after the first `skipped`.
    fn slice(self, bytes: &[u8], skipped: i128, count: i128) -> &[u8] {
        let offset = |bytes, units: i128| self.starts(bytes).nth(units.clamp(0, usize::MAX as i128) as usize);
        let rest = &bytes[offset(bytes, skipped).unwrap_or(bytes.len())..];
        &rest[..offset(rest, count).unwrap_or(rest.len())]
    }
}

/// A function that gives a string. `shape` has a letter for each argument, and its last stands for the rest:
/// `i` is an integer, `s` a string that has a say in the result's collation, and `t` one that has none.
fn shaped(call: &Call<'_>, shape: &str) -> Result<(Kernel, Units)> {
    let kinds = || call.args.iter().zip(shape.chars().chain(shape.chars().last().into_iter().cycle()));
    let text = Text::common(kinds().filter(|(_, kind)| *kind == 's').map(|(arg, _)| arg))?;
    let convert = |(arg, kind): (&Typed, char)| {
        if kind == 'i' { to_int(arg.clone()) } else { to_text_as(arg.clone(), &text) }
    };
    let (args, units) = (kinds().map(convert).collect::<Result<Vec<_>>>()?, Units(!text.is_binary()));
    Ok((Kernel::new(call.name, args, Type::Text(text)), units))
}

fn edit(call: &Call<'_>, shape: &str, body: for<'a> fn(Units, Row<'a>) -> Result<Out<'a>>) -> Result<Typed> {
    let (kernel, units) = shaped(call, shape)?;
    Ok(kernel.strict(move |row| body(units, row)))
}

fn of_bytes(call: &Call<'_>, ty: Type, body: fn(&[u8]) -> Out<'static>) -> Result<Typed> {
    Ok(Kernel::new(call.name, call.rest(0, to_bytes)?, ty).strict(move |row| Ok(body(row.bytes(0)))))
}

/// One character for one, so `ß` stays.
fn upper(letter: char) -> char {
    let mut upper = letter.to_uppercase();
    match u32::from(letter) {
        point @ (0x1f80..=0x1f87 | 0x1f90..=0x1f97 | 0x1fa0..=0x1fa7) => char::from_u32(point + 8),
        point @ (0x1fb3 | 0x1fc3 | 0x1ff3) => char::from_u32(point + 9),
        _ => upper.next().filter(|_| upper.next().is_none()),
    }
    .unwrap_or(letter)
}

fn recase(call: &Call<'_>, change: fn(char) -> char) -> Result<Typed> {
    let is_gbk = Text::common(&call.args)?.charset == Charset::Gbk;
    let (kernel, units) = shaped(call, "s")?;
    Ok(kernel.strict(move |row| match units.0 {
        // TiDB has a list of exceptions there.
        true if is_gbk && row.text(0).chars().any(|it| !it.is_ascii() && change(it) != it) => {
            refuse("changing the case of GBK letters outside ASCII")
        }
        true => Ok(row.text(0).chars().map(change).collect::<String>().into()),
        false => Ok(row.bytes(0).into()),
    }))
}

fn substring(units: Units, row: Row<'_>) -> Result<Out<'_>> {
    let skipped = if row.int(1) < 0 { units.count(row.bytes(0)) + row.int(1) } else { row.int(1) - 1 };
    let count = if row.len() > 2 { row.int(2) } else { i128::MAX };
    Ok(units.slice(row.bytes(0), skipped, if skipped < 0 { 0 } else { count }).into())
}

fn substring_index<'a>(text: &'a [u8], delimiter: &[u8], count: i128) -> &'a [u8] {
    if count == 0 || delimiter.is_empty() {
        return b"";
    }
    // A searcher takes longer to make than a row does to search for a short delimiter.
    let find = |from: usize| match delimiter {
        [first, ..] if delimiter.len() <= size_of::<u64>() => memchr::memchr_iter(*first, &text[from..])
            .map(|at| from + at)
            .find(|at| text[*at..].starts_with(delimiter)),
        _ => memmem::find(&text[from..], delimiter).map(|at| from + at),
    };
    let found = || std::iter::successors(find(0), |at| find(at + delimiter.len()));
    let wanted = if count > 0 { count - 1 } else { found().count() as i128 + count };
    match usize::try_from(wanted).ok().and_then(|at| found().nth(at)) {
        Some(at) if count > 0 => &text[..at],
        Some(at) => &text[at + delimiter.len()..],
        None => text,
    }
}

fn trim(row: Row<'_>, leading: bool, trailing: bool) -> &[u8] {
    let (mut text, unwanted) = (row.bytes(0), if row.len() > 1 { row.bytes(1) } else { b" " });
    while let Some(rest) = text.strip_prefix(unwanted).filter(|_| leading && !unwanted.is_empty()) {
        text = rest;
    }
    while let Some(rest) = text.strip_suffix(unwanted).filter(|_| trailing && !unwanted.is_empty()) {
        text = rest;
    }
    text
}

fn check_size(bytes: i128) -> Result<()> {
    match bytes > MAX_BYTES as i128 {
        true => Err(Error::new(
            ErrorKind::Exhausted,
            format!("a function made a string of over {MAX_BYTES} bytes"),
        )),
        false => Ok(()),
    }
}

fn replace(_: Units, row: Row<'_>) -> Result<Out<'_>> {
    let (text, old, new) = (row.bytes(0), row.bytes(1), row.bytes(2));
    let (mut out, mut done) = (Vec::new(), 0);
    for at in memmem::find_iter(text, old).take_while(|_| !old.is_empty()) {
        out.extend(text[done..at].iter().chain(new));
        check_size(out.len() as i128 - at as i128)?;
        done = at + old.len();
    }
    out.extend(&text[done..]);
    Ok(out.into())
}

fn repeat(text: &[u8], count: i128) -> Result<Vec<u8>> {
    check_size(text.len() as i128 * count)?;
    Ok(text.repeat(count.clamp(0, MAX_BYTES as i128) as usize))
}

fn pad(units: Units, row: Row<'_>, on_left: bool) -> Result<Out<'_>> {
    let (text, length, filler) = (row.bytes(0), row.int(1), row.bytes(2));
    let missing = length - units.count(text);
    if length < 0 || missing <= 0 {
        return Ok((length >= 0).then(|| units.slice(text, 0, length)).into());
    }
    if filler.is_empty() {
        // Releases of TiDB differ.
        return refuse("padding with an empty string");
    }
    let filler = repeat(filler, missing / units.count(filler) + 1)?;
    let filler = units.slice(&filler, 0, missing);
    Ok(if on_left { [filler, text] } else { [text, filler] }.concat().into())
}

fn insert(units: Units, row: Row<'_>) -> Result<Out<'_>> {
    let (text, skipped, count) = (row.bytes(0), row.int(1) - 1, row.int(2));
    if !(0..units.count(text)).contains(&skipped) {
        return Ok(text.into());
    }
    let after = if count < 0 { b"" } else { units.slice(text, skipped + count, i128::MAX) };
    Ok([units.slice(text, 0, skipped), row.bytes(3), after].concat().into())
}

/// Where case is ignored, TiDB searches the text in lower case, so accents still count.
fn locate(call: &Call<'_>, needle: usize, haystack: usize) -> Result<Typed> {
    let text = Text::common(&call.args[..2])?;
    let (units, folds) = (Units(!text.is_binary()), text.ignores_case()?);
    let string = |at: usize| {
        let value = to_text_as(call.arg(at), &text)?;
        if folds { super::call("lower", vec![value], call.environment) } else { Ok(value) }
    };
    let start = call.args.get(2).cloned().map_or(Ok(Typed::int(1)), to_int)?;
    Ok(Kernel::new("locate", [string(needle)?, string(haystack)?, start], Type::INT).strict(move |row| {
        let skipped = row.int(2) - 1;
        let rest = units.slice(row.bytes(1), skipped, i128::MAX);
        let found =
            memmem::find(rest, row.bytes(0)).filter(|_| (0..=units.count(row.bytes(1))).contains(&skipped));
        Ok(found.map_or(0, |at| skipped + units.count(&rest[..at]) + 1).into())
    }))
}

fn find_in_set(call: &Call<'_>) -> Result<Typed> {
    let text = Text::common(&call.args)?;
    let collation = text.collation()?;
    Ok(Kernel::new(call.name, call.rest(0, |arg| to_text_as(arg, &text))?, Type::INT).strict(move |row| {
        // Trailing spaces count here.
        let key = |item: &[u8]| collation.sort_key(&[item, b"."].concat()).into_owned();
        let (wanted, mut items) = (key(row.bytes(0)), row.bytes(1).split(|byte| *byte == b','));
        Ok(items
            .position(|item| !row.bytes(1).is_empty() && key(item) == wanted)
            .map_or(0, |at| at + 1)
            .into())
    }))
}

fn field(call: &Call<'_>) -> Result<Typed> {
    let all =
        |test: fn(&Type) -> bool| call.args.iter().all(|arg| test(&arg.ty) || matches!(arg.ty, Type::Null));
    let args = match () {
        () if all(|ty| ty.text().is_some()) => convert::unify(call.args.clone())?,
        () if all(Type::is_integer) => call.args.clone(),
        () => call.rest(0, convert::to_double)?,
    };
    let branch =
        |at: usize| Ok((compare(args[0].clone(), Operator::Eq, args[at].clone())?, Typed::int(at as i64)));
    case((1..args.len()).map(branch).collect::<Result<_>>()?, Typed::int(0))
}

/// `FORMAT(1234.5, 2)` is `1,234.50`.
fn format(call: &Call<'_>) -> Result<Typed> {
    let places = call.constant(1)?.clamp(0, decimal::MAX_SCALE.into()) as u8;
    let Some(digits) = call.args[0].ty.digits() else {
        return refuse(format!("FORMAT of {}", call.args[0].ty));
    };
    let value = convert::rescale(
        call.arg(0),
        Type::Decimal(Digits::new(digits.whole + 1, places)),
        Rounding::Nearest,
    );
    Ok(Kernel::new(call.name, [value], Type::Text(Text::LITERAL)).strict(move |row| {
        let mut text = decimal::to_text(row.digits(0), places);
        let (first, point) = (usize::from(text.starts_with('-')), text.find('.').unwrap_or(text.len()));
        (first + 1..point).rev().filter(|at| (point - at) % 3 == 0).for_each(|at| text.insert(at, ','));
        Ok(text.into())
    }))
}

/// `REGEXP`. TiDB's patterns are Go's, which Rust's follow but for classes such as `\w`: there they are ASCII.
fn matches(call: &Call<'_>) -> Result<Typed> {
    let text = Text::common(&call.args)?;
    let Some(pattern) = call.args[1].constant_text().filter(|_| !text.is_binary()) else {
        return refuse("REGEXP with a binary string, or with a pattern that is not constant text,");
    };
    if pattern.is_empty() || ["&&", "--", "~~", r"\<", r"\>", "(?x"].iter().any(|odd| pattern.contains(odd)) {
        return refuse(format!("the pattern {pattern:?}"));
    }
    let (mut ascii, mut letters) = (String::new(), pattern.chars());
    while let Some(letter) = letters.next() {
        match (letter == '\\').then(|| letters.next()).flatten() {
            Some('d') => ascii += "[0-9]",
            Some('D') => ascii += "[^0-9]",
            Some('w') => ascii += "[0-9A-Za-z_]",
            Some('W') => ascii += "[^0-9A-Za-z_]",
            Some('s') => ascii += r"[\t\n\f\r ]",
            Some('S') => ascii += r"[^\t\n\f\r ]",
            Some(edge @ ('b' | 'B')) => ascii += &format!(r"(?-u:\{edge})"),
            escaped => ascii.extend([letter].into_iter().chain(escaped)),
        }
    }
    let regex = regex::RegexBuilder::new(&ascii)
        .case_insensitive(text.ignores_case()?)
        .build()
        .map_err(Error::invalid)?;
    let kernel = Kernel::new(call.name, call.rest(0, |arg| to_text_as(arg, &text))?, Type::Bool);
    Ok(kernel.strict(move |row| Ok(regex.is_match(row.text(0)).into())))
}
