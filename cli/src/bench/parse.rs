//! Sizes and names, as users of nccl-tests type them too.

use super::usage_error;
use std::fmt::Display;

const SYNONYMS: [(&str, &str); 18] = [
    ("half", "f16"),
    ("float16", "f16"),
    ("bfloat16", "bf16"),
    ("float", "f32"),
    ("float32", "f32"),
    ("double", "f64"),
    ("float64", "f64"),
    ("int8", "i8"),
    ("int16", "i16"),
    ("int32", "i32"),
    ("int64", "i64"),
    ("uint8", "u8"),
    ("uint16", "u16"),
    ("uint32", "u32"),
    ("uint64", "u64"),
    ("prod", "product"),
    ("avg", "mean"),
    ("bcast", "broadcast"),
];

pub fn size(text: &str) -> Result<usize, &'static str> {
    const EXPECTED: &str = "give a number of bytes, such as 8, 4K, 1.5M or 2GiB";
    let text = text.trim().to_lowercase();
    let (amount, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let shift = match unit {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return Err(EXPECTED),
    };
    let bytes = amount.trim().parse::<f64>().or(Err(EXPECTED))? * (1u64 << shift) as f64;
    let fits = (0.0..isize::MAX as f64).contains(&bytes);
    fits.then_some(bytes as usize).ok_or(EXPECTED)
}

/// The members of `all` that `text` lists, whatever its letter case, dashes and underscores.
pub fn names<T: Copy + Display>(flag: &str, text: &str, all: &[T]) -> rallier::Result<Vec<T>> {
    let plain = |name: &str| name.trim().to_lowercase().replace(['_', '-'], "");
    if plain(text) == "all" {
        return Ok(all.to_vec());
    }
    let find = |given: &str| {
        let name = plain(given);
        let synonym = SYNONYMS.iter().find(|pair| pair.0 == name);
        let name = synonym.map_or(name.as_str(), |pair| pair.1);
        let found = all.iter().find(|known| plain(&known.to_string()) == name);
        found.copied().ok_or_else(|| {
            let known = listed(all);
            usage_error(format!("{flag} has {given:?}, but takes {known}, or all"))
        })
    };
    text.split(',').map(find).collect()
}

pub fn listed(all: &[impl Display]) -> String {
    let names: Vec<_> = all.iter().map(ToString::to_string).collect();
    names.join(", ").to_lowercase()
}
