//! Symbolic lengths and their nominal values.
//!
//! The shape rules compute in unchecked `i32`, and recurse over expressions. So whatever is too
//! large or too deep becomes a fresh symbol here, which keeps its nominal value for the costs.

use crate::pipeline::Dim;
use crate::pipeline::onnx::proto::Dimension;
use crate::pipeline::value::nominal_length;
use rten_shape_inference::{SymExpr, SymTensor, SymbolGen};
use std::collections::{BTreeMap, HashMap, HashSet};

/// The most axes of a shape that is followed.
pub(super) const MAX_RANK: usize = 64;
/// The most elements of a tensor whose values are followed.
pub(super) const MAX_VALUES: usize = 2 * MAX_RANK;
const MAX_DEPTH: u32 = 3;

pub(super) struct Symbols {
    pub fresh: SymbolGen,
    nominal: HashMap<String, i64>,
    /// The symbols whose nominal values follow from those of the inputs. The others' are guesses.
    derived: HashSet<String>,
    inputs_are_fixed: bool,
    /// Equal expressions get the same symbol, so that they still cancel.
    placeholders: HashMap<SymExpr, SymExpr>,
}

impl Symbols {
    pub fn new(dims: &BTreeMap<String, u64>) -> Self {
        Self {
            // No exporter puts a NUL in a name.
            fresh: SymbolGen::with_prefix("\0".into()),
            nominal: dims
                .iter()
                .map(|(name, &length)| (name.clone(), length as i64))
                .collect(),
            derived: dims.keys().cloned().collect(),
            inputs_are_fixed: dims.is_empty(),
            placeholders: HashMap::new(),
        }
    }

    /// The nominal lengths of the axes of `tensor`.
    pub fn lengths(&self, tensor: &SymTensor) -> Option<Vec<u64>> {
        let length = |(axis, dim)| {
            self.value(&dim)
                .map_or(nominal_length(axis, ""), |n| n.max(0) as u64)
        };
        Some(tensor.shape()?.enumerate().map(length).collect())
    }

    fn value(&self, expression: &SymExpr) -> Option<i64> {
        use SymExpr::*;
        let of = |expression| self.value(expression);
        match expression {
            Value(value) => Some((*value).into()),
            Var(symbol) => self.nominal.get(&symbol.name).copied(),
            Neg(a) => of(a)?.checked_neg(),
            Add(a, b) => of(a)?.checked_add(of(b)?),
            Sub(a, b) => of(a)?.checked_sub(of(b)?),
            Mul(a, b) => of(a)?.checked_mul(of(b)?),
            Div(a, b) => of(a)?.checked_div(of(b)?),
            DivCeil(a, b) => of(a)?
                .checked_neg()?
                .checked_div_euclid(of(b)?)?
                .checked_neg(),
            Min(a, b) => Some(of(a)?.min(of(b)?)),
            Max(a, b) | Broadcast(a, b) => Some(of(a)?.max(of(b)?)),
        }
    }

    /// A new symbol that is nominally as large as `expression`.
    pub fn about(&mut self, expression: &SymExpr) -> SymExpr {
        self.derive(expression, expression.is_positive())
    }

    fn derive(&mut self, expression: &SymExpr, positive: bool) -> SymExpr {
        let symbol = self.symbol(self.value(expression), positive);
        if let SymExpr::Var(new) = &symbol
            && self.is_derived(expression)
        {
            self.derived.insert(new.name.clone());
        }
        symbol
    }

    fn is_derived(&self, expression: &SymExpr) -> bool {
        expression.iter().all(
            |part| !matches!(part, SymExpr::Var(symbol) if !self.derived.contains(&symbol.name)),
        )
    }

    /// Whether the nominal size of `tensor` rests on a guess.
    pub fn is_guess(&self, tensor: &SymTensor) -> bool {
        tensor
            .shape()
            .is_none_or(|mut shape| shape.any(|dim| !self.is_derived(&dim)))
    }

    /// A tensor of which only the number of axes is known.
    pub fn of_rank(&mut self, rank: usize) -> SymTensor {
        match rank {
            ..=MAX_RANK => SymTensor::from_shape(self.fresh.gen_shape(rank)),
            _ => unknown(),
        }
    }

    fn symbol(&mut self, nominal: Option<i64>, positive: bool) -> SymExpr {
        let symbol = if positive {
            self.fresh.gen_positive()
        } else {
            self.fresh.generate()
        };
        if let (SymExpr::Var(symbol), Some(nominal)) = (&symbol, nominal) {
            self.nominal.insert(symbol.name.clone(), nominal);
        }
        symbol
    }

    fn placeholder(&mut self, expression: &SymExpr, is_length: bool) -> SymExpr {
        if let Some(symbol) = self.placeholders.get(expression) {
            return symbol.clone();
        }
        let symbol = self.derive(expression, is_length || expression.is_positive());
        self.placeholders.insert(expression.clone(), symbol.clone());
        symbol
    }

    /// `expressions`, made safe to multiply with each other.
    pub fn multipliable(&mut self, expressions: impl Iterator<Item = SymExpr>) -> Vec<SymExpr> {
        let mut product = 1u64;
        let safe = |expression| match product.saturating_mul(magnitude(&expression)) {
            larger if fits(larger) => {
                product = larger;
                expression
            }
            _ => self.placeholder(&expression, false),
        };
        expressions.map(safe).collect()
    }

    /// A rule's result, simplified and within the limits.
    ///
    /// A length that the rule could not tell is nominally that of the same axis in `like`.
    pub fn normalise(&mut self, tensor: &SymTensor, like: &[u64]) -> SymTensor {
        if let Some(value) = tensor.as_scalar() {
            return SymTensor::from_scalar(self.simplified(value, false));
        }
        if let Some(values) = tensor
            .as_vector()
            .filter(|values| values.len() <= MAX_VALUES)
        {
            return SymTensor::from_vec(values.iter().map(|v| self.simplified(v, false)).collect());
        }
        let Some(shape) = tensor.shape().filter(|shape| shape.len() <= MAX_RANK) else {
            return unknown();
        };
        let like = if like.len() == shape.len() { like } else { &[] };
        let dims = shape.enumerate().map(|(axis, dim)| {
            let dim = match self.simplified(&dim, true) {
                SymExpr::Value(..0) => self.fresh.gen_positive(),
                dim => dim,
            };
            if let SymExpr::Var(symbol) = &dim {
                let guess = like.get(axis).copied().unwrap_or(nominal_length(axis, ""));
                self.nominal
                    .entry(symbol.name.clone())
                    .or_insert(guess as i64);
            }
            dim
        });
        SymTensor::from_shape(dims.collect())
    }

    fn simplified(&mut self, expression: &SymExpr, is_length: bool) -> SymExpr {
        if matches!(expression, SymExpr::Value(-0x7fff_ffff..) | SymExpr::Var(_)) {
            return expression.clone();
        }
        if !fits(magnitude(expression)) {
            return self.placeholder(expression, is_length);
        }
        let simple = without_clamped_broadcast(expression.simplify());
        let divides = simple
            .iter()
            .any(|e| matches!(e, SymExpr::Div(..) | SymExpr::DivCeil(..)));
        if divides
            || simple.exceeds_depth(MAX_DEPTH)
            || (is_length && !simple.is_positive() && !is_fixed(&simple))
        {
            return self.placeholder(&simple, is_length);
        }
        simple
    }

    /// `inferred`, with what it lacks taken from the shape that the file declares.
    pub fn complete(&mut self, inferred: SymTensor, declared: &[Dimension]) -> SymTensor {
        let conflicts = inferred.ndim().is_some_and(|rank| rank != declared.len());
        if conflicts || inferred.values().is_some() || declared.len() > MAX_RANK {
            return inferred;
        }
        let dims = declared.iter().enumerate().map(|(axis, dim)| {
            let known = inferred.size(axis);
            let name = &dim.dim_param;
            match (known, dim.dim_value) {
                (Some(known), _) if !known.iter().any(is_fresh) => known,
                (known, Some(length @ 0..)) => match i32::try_from(length) {
                    // Where the inputs' lengths vary, this one may date from before they did.
                    Ok(length) if known.is_none() || self.inputs_are_fixed => length.into(),
                    _ => self.symbol(Some(length), true),
                },
                (known, None) if !name.is_empty() => {
                    let nominal = known.and_then(|known| self.value(&known));
                    let nominal = nominal.unwrap_or(nominal_length(axis, name) as i64);
                    self.nominal.entry(name.clone()).or_insert(nominal);
                    SymExpr::pos_var(name)
                }
                (Some(known), _) => known,
                (None, _) => self.symbol(Some(nominal_length(axis, "") as i64), true),
            }
        });
        SymTensor::from_shape(dims.collect())
    }
}

/// Transformers add `table[..length]` to something of `length`. The sum has `length`.
fn without_clamped_broadcast(expression: SymExpr) -> SymExpr {
    if let SymExpr::Broadcast(a, b) = &expression {
        for (length, other) in [(a, b), (b, a)] {
            if let SymExpr::Min(x, y) = &**other
                && (x == length || y == length)
            {
                return (**length).clone();
            }
        }
    }
    expression
}

/// A bound on every constant that simplifying `expression` can compute.
pub(super) fn magnitude(expression: &SymExpr) -> u64 {
    use SymExpr::*;
    match expression {
        Value(value) => value.unsigned_abs().max(1).into(),
        Var(_) => 1,
        Neg(a) => magnitude(a),
        Add(a, b) | Sub(a, b) => magnitude(a).saturating_add(magnitude(b)),
        Mul(a, b) | Div(a, b) | DivCeil(a, b) => magnitude(a).saturating_mul(magnitude(b)),
        Min(a, b) | Max(a, b) | Broadcast(a, b) => magnitude(a).max(magnitude(b)),
    }
}

pub(super) fn fits(magnitude: u64) -> bool {
    magnitude <= i32::MAX as u64
}

fn is_fixed(expression: &SymExpr) -> bool {
    matches!(expression, SymExpr::Value(_))
}

fn is_fresh(expression: &SymExpr) -> bool {
    matches!(expression, SymExpr::Var(symbol) if symbol.synthetic)
}

/// The shape as a stage declares it. Runtimes check inputs against it, so it claims only
/// numbers and the model's own symbols.
pub(super) fn declared_shape(tensor: &SymTensor) -> Option<Vec<Dim>> {
    let dim = |dim| match dim {
        SymExpr::Value(length @ 0..) => Dim::Fixed(length as u64),
        SymExpr::Var(symbol) if !symbol.synthetic => Dim::Symbol(symbol.name.clone()),
        _ => Dim::Unknown,
    };
    Some(tensor.shape()?.map(dim).collect())
}

pub(super) fn unknown() -> SymTensor {
    SymTensor::unknown("no rule")
}

pub(super) fn shape_only(tensor: &SymTensor) -> SymTensor {
    tensor
        .shape()
        .map_or_else(unknown, |shape| SymTensor::from_shape(shape.collect()))
}

/// Exporters write "to the end" as the largest `i64`, and the rules expect the largest `i32`.
pub(super) fn narrow(value: i64) -> i32 {
    value.clamp((-i32::MAX).into(), i32::MAX.into()) as i32
}

pub(super) fn vector(values: &[i64]) -> SymTensor {
    if values.len() > MAX_VALUES {
        return SymTensor::from_fixed_shape(&[values.len()]);
    }
    SymTensor::from_vec(values.iter().map(|&value| narrow(value).into()).collect())
}
