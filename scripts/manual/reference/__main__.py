from scripts.manual.reference import PAGES, render

for page in PAGES:
    page.write_text(render(page))
