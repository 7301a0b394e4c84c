package model

import (
	"go/doc/comment"
	"regexp"
	"strings"
	"unicode"
)

// Doc is a doc comment, freed of Go: its opening no longer repeats the name, and what it says of
// other declarations is a [Ref].
type Doc []Block

// BlockKind tells the blocks of a Doc apart.
type BlockKind int

// The kinds of block.
const (
	Paragraph BlockKind = iota
	Item                // of a list
	Verbatim            // one span, with its line breaks
)

// Block is a paragraph, a list item or preformatted text.
type Block struct {
	Kind  BlockKind
	Spans []Span
}

// Span is plain text, or a mention of something that each language names in its own way.
type Span struct {
	Text string
	Ref  *Ref
}

// Ref is what a span mentions. Beside C, one of Func, Member, Field and Param is set, or else
// it is a type.
type Ref struct {
	C      string
	Type   Type // the type itself, or the one that has the Member or Field
	Func   *Func
	Member *Member
	Field  *Field
	Param  *Value
}

// Note returns the doc with one more paragraph.
func (d Doc) Note(text string) Doc {
	return append(d[:len(d):len(d)], Block{Spans: []Span{{Text: text}}})
}

// Lines spells each mention with name, and wraps the text at width. Blocks are an empty line apart.
func (d Doc) Lines(width int, name func(*Ref) string) []string {
	var lines []string
	for i, block := range d {
		if i > 0 && (block.Kind != Item || d[i-1].Kind != Item) {
			lines = append(lines, "")
		}
		var text strings.Builder
		for _, span := range block.Spans {
			if span.Ref != nil {
				span.Text = name(span.Ref)
			}
			text.WriteString(span.Text)
		}
		switch block.Kind {
		case Paragraph:
			lines = append(lines, wrap(text.String(), width, "", "")...)
		case Item:
			lines = append(lines, wrap(text.String(), width, "- ", "  ")...)
		case Verbatim:
			for line := range strings.Lines(text.String()) {
				lines = append(lines, strings.TrimRight("    "+strings.ReplaceAll(line, "\t", "    "), " \n"))
			}
		}
	}
	return lines
}

func wrap(text string, width int, first, rest string) []string {
	var lines []string
	for _, word := range strings.Fields(text) {
		switch last := len(lines) - 1; {
		case last < 0:
			lines = append(lines, first+word)
		case len(lines[last])+1+len(word) > width:
			lines = append(lines, rest+word)
		default:
			lines[last] += " " + word
		}
	}
	return lines
}

// A scope finds what a name means in one doc comment, or returns nil.
type scope func(name string) *Ref

var (
	mention = regexp.MustCompile(`\[\*?[A-Za-z][\w.]*\]|[A-Za-z]\w*(\.[A-Z]\w*)?`)
	opening = regexp.MustCompile(`^(?:An? |The )?(\w+) (?:is |are |means (?:that )?)?`)
)

func parseDoc(text string, subject Name, lookup scope) Doc {
	if m := opening.FindStringSubmatch(text); m != nil && m[1] == string(subject) {
		if rest := text[len(m[0]):]; !strings.HasPrefix(rest, "and ") {
			text = capitalize(rest)
		}
	}
	var doc Doc
	add := func(kind BlockKind, text []comment.Text) {
		doc = append(doc, Block{kind, findMentions(flatten(text), lookup)})
	}
	for _, block := range new(comment.Parser).Parse(text).Content {
		switch block := block.(type) {
		case *comment.Paragraph:
			add(Paragraph, block.Text)
		case *comment.Heading:
			add(Paragraph, block.Text)
		case *comment.List:
			for _, item := range block.Items {
				for _, content := range item.Content {
					add(Item, content.(*comment.Paragraph).Text)
				}
			}
		case *comment.Code:
			doc = append(doc, Block{Verbatim, []Span{{Text: block.Text}}})
		}
	}
	return doc
}

func flatten(text []comment.Text) string {
	var s strings.Builder
	for _, t := range text {
		switch t := t.(type) {
		case comment.Plain:
			s.WriteString(string(t))
		case comment.Italic:
			s.WriteString(string(t))
		case *comment.Link:
			s.WriteString(flatten(t.Text))
		case *comment.DocLink:
			s.WriteString(flatten(t.Text))
		}
	}
	return strings.ReplaceAll(s.String(), "\n", " ")
}

// findMentions takes for a name each [link], and each word that English would not write so: one with
// a capital inside it, or a capitalized one in the middle of a sentence.
func findMentions(text string, lookup scope) []Span {
	var spans []Span
	done := 0
	for _, at := range mention.FindAllStringIndex(text, -1) {
		word := text[at[0]:at[1]]
		name := strings.Trim(word, "[*]")
		before := strings.TrimSpace(text[:at[0]])
		midSentence := before != "" && !strings.HasSuffix(before, ".")
		isLink := name != word
		if !isLink && !strings.ContainsFunc(name[1:], unicode.IsUpper) &&
			(!midSentence || unicode.IsLower(rune(name[0]))) {
			continue
		}
		if ref := lookup(name); ref != nil || isLink {
			spans = append(spans, Span{Text: text[done:at[0]]}, Span{name, ref})
			done = at[1]
		}
	}
	return append(spans, Span{Text: text[done:]})
}
