package model

import (
	"regexp"
	"slices"
	"strings"
)

// Name is a Go identifier, which each language respells.
type Name string

// A word is a plural initialism (IDs), a capitalized or lower-case word, or an initialism.
var (
	initialismEnd = regexp.MustCompile(`([A-Z])([A-Z][a-rt-z]|[A-Z]s[a-z])`)
	wordEnd       = regexp.MustCompile(`([a-z0-9])([A-Z])`)
)

// Snake returns alloc_raw for AllocRaw, and buffer_id for BufferID.
func (n Name) Snake() string {
	s := initialismEnd.ReplaceAllString(string(n), "${1}_$2")
	return strings.ToLower(wordEnd.ReplaceAllString(s, "${1}_$2"))
}

// Upper returns ALLOC_RAW for AllocRaw.
func (n Name) Upper() string { return strings.ToUpper(n.Snake()) }

// Pascal returns BufferId for bufferID.
func (n Name) Pascal() string {
	var s strings.Builder
	for word := range strings.SplitSeq(n.Snake(), "_") {
		s.WriteString(capitalize(word))
	}
	return s.String()
}

// Camel returns bufferId for BufferID.
func (n Name) Camel() string {
	s := n.Pascal()
	return strings.ToLower(s[:1]) + s[1:]
}

func capitalize(s string) string {
	if s == "" {
		return s
	}
	return strings.ToUpper(s[:1]) + s[1:]
}

// The words of C and C++ that Go allows as names.
var cKeywords = strings.Fields(`alignas alignof and auto bool catch char class delete do double enum
	explicit export extern float friend inline int long namespace new not operator or private
	protected public register restrict short signed sizeof static template this throw try typedef
	union unsigned using virtual void volatile while xor`)

// cName names a parameter or a field in the header. Durations carry their unit.
func cName(n Name, t Type) string {
	switch s := n.Snake(); {
	case t.Kind == Duration:
		return s + "_ns"
	case slices.Contains(cKeywords, s):
		return s + "_"
	default:
		return s
	}
}
