//! The macros that turn the option table into types.

/// Defines a group from its rows: the [`Spec`](super::spec::Spec)s, the typed settings that the mechanism reads, and,
/// if a `pub struct` is named, the builder type with a setter for each row.
///
/// A row is `name(the setter's type) -> the setting's type, what it accepts, its default;`. An option that can be off
/// has `or no_name` before the arrow, since a macro cannot make up the name of the setter that turns it off.
macro_rules! group {
    (
        $group:ident => $settings:ident {
            $(
                $(#[doc = $doc:literal])*
                $name:ident($($given:tt)*) $(or $off:ident)? -> $stored:ty, $kind:expr, $default:expr;
            )*
        }
    ) => {
        $(const _: () = {
            let has_off_setter = !<[&str]>::is_empty(&[$(stringify!($off))?]);
            assert!(has_off_setter == Group::$group.key(stringify!($name)).spec().can_be_off());
        };)*

        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct $settings {
            $(pub $name: $stored,)*
        }

        impl $settings {
            pub(super) const ROWS: &[Spec] =
                &[$(Spec { name: stringify!($name), doc: concat!($($doc),*), kind: $kind, default: $default },)*];

            /// Reads options whose defaults are filled in.
            pub(crate) fn read(options: &Options) -> Self {
                Self { $($name: options.read(const { Group::$group.key(stringify!($name)) }),)* }
            }
        }
    };
    (
        off setters in macro $setters:ident;
        $group:ident => $settings:ident {
            $(
                $(#[doc = $doc:literal])*
                $name:ident($($given:tt)*) $(or $off:ident)? -> $stored:ty, $kind:expr, $default:expr;
            )*
        }
    ) => {
        group!($group => $settings {
            $($(#[doc = $doc])* $name($($given)*) $(or $off)? -> $stored, $kind, $default;)*
        });

        /// The setters that turn options off, for a builder in a later layer that has a `turn_off`.
        macro_rules! $setters {
            () => {$($(
                #[doc = $crate::options::off_doc!($name)]
                pub fn $off(self) -> Self {
                    self.turn_off(stringify!($name))
                }
            )?)*};
        }
        pub(crate) use $setters;
    };
    (
        $(#[$meta:meta])*
        pub struct $builder:ident;
        $group:ident => $settings:ident {
            $(
                $(#[doc = $doc:literal])*
                $name:ident($($given:tt)*) $(or $off:ident)? -> $stored:ty, $kind:expr, $default:expr;
            )*
        }
    ) => {
        group!($group => $settings {
            $($(#[doc = $doc])* $name($($given)*) $(or $off)? -> $stored, $kind, $default;)*
        });

        $(#[$meta])*
        #[derive(Clone, Copy, Debug)]
        #[must_use]
        pub struct $builder {
            name: Option<Name>,
            rows: [Option<Input<'static>>; $settings::ROWS.len()],
        }

        impl $builder {
            /// Every option at its default.
            pub const fn new() -> Self {
                Self { name: None, rows: [None; $settings::ROWS.len()] }
            }

            $(group!(@setter $builder $group $(#[doc = $doc])* $name($($given)*));)*

            $($(
                #[doc = off_doc!($name)]
                pub const fn $off(mut self) -> Self {
                    self.rows[const { Group::$group.key(stringify!($name)).row }] = Some(Input::Flag(false));
                    self
                }
            )?)*
        }

        impl Default for $builder {
            fn default() -> Self {
                Self::new()
            }
        }

        impl OptionType for $builder {}

        impl<'a> Constant<'a, $builder> {
            /// The whole group, as an input.
            pub const fn input(self) -> Input<'a> {
                let name = match &self.0.name {
                    Some(name) => Some(name.as_str()),
                    None => None,
                };
                Input::Group(Group::$group, name, &self.0.rows)
            }
        }
    };
    (@setter $builder:ident $group:ident $(#[$doc:meta])* name(&str)) => {
        /// The state of this name, as `new().name(name)`. With no other option it only refers to that state.
        pub const fn named(name: &str) -> Self {
            Self::new().name(name)
        }

        $(#[$doc])*
        pub const fn name(mut self, name: &str) -> Self {
            self.name = Some(*Name::new().push(name));
            self
        }
    };
    (@setter $builder:ident $group:ident $(#[$doc:meta])* $name:ident(off or $type:ty, $const_name:ident)) => {
        group!(@const_setter $group
            #[doc = concat!("As ", doc_link!($name), " with a value, for a constant.")]
            $const_name $name($type));

        $(#[$doc])*
        pub fn $name(mut self, value: impl OrOff<$type>) -> Self {
            self.rows[const { Group::$group.key(stringify!($name)).row }] = Some(value.input());
            self
        }
    };
    (@setter $builder:ident $group:ident $(#[$doc:meta])* $name:ident($type:ty)) => {
        group!(@const_setter $group $(#[$doc])* $name $name($type));
    };
    (@const_setter $group:ident $(#[$doc:meta])* $setter:ident $name:ident($type:ty)) => {
        $(#[$doc])*
        pub const fn $setter(mut self, value: $type) -> Self {
            self.rows[const { Group::$group.key(stringify!($name)).row }] = Some(Constant(&value).input());
            self
        }
    };
}

/// A link to a setter, for the documentation of another.
macro_rules! doc_link {
    ($name:ident) => {
        concat!("[`", stringify!($name), "`](Self::", stringify!($name), ")")
    };
}

/// The documentation of the setter that turns an option off.
macro_rules! off_doc {
    ($name:ident) => {
        concat!("Turns ", $crate::options::doc_link!($name), " off, even where a parent or a file's `defaults` set it.")
    };
}

/// Defines the enum of an option that is one of a few words. The first is the default.
macro_rules! choice {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$doc])* $variant,)*
        }

        impl $name {
            const WORDS: &[&str] = &[$($word),*];
            const KIND: Kind = Kind::Choice(Self::WORDS);
            const DEFAULT: Initial = Initial::Is(Input::Text(Self::WORDS[0], None));
        }

        impl OptionType for $name {}

        impl Constant<'_, $name> {
            /// The choice, as an option's input.
            pub const fn input(self) -> Input<'static> {
                Input::Text($name::WORDS[*self.0 as usize], None)
            }
        }

        impl FromValue for $name {
            fn from_value(value: Option<&Value>) -> Option<Self> {
                match value?.text()? {
                    $($word => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

/// Lets a name stand for the state of that name, as in `.circuit("orders")`.
macro_rules! from_names {
    ($($builder:ident),*) => {$(
        impl<S: AsRef<str>> From<S> for $builder {
            fn from(name: S) -> Self {
                Self::named(name.as_ref())
            }
        }
    )*};
}

pub(super) use {choice, from_names, group};
pub(crate) use {doc_link, off_doc};
