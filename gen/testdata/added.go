package core

// TwiceOver doubles [Counter.Total].
func (c Counter) TwiceOver() (int, error) {
	total, err := c.Total()
	return 2 * total, err
}
